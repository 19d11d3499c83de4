"""The `torch` engine: any model on any device, and the readable definition of an update."""
