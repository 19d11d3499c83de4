"""Real servers and processes for the tests and benchmarks, all on loopback."""
