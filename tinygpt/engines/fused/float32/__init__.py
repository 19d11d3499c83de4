"""What the GPT kernel and the kernel of programs share: their routines, their loop over steps, and their engine."""
