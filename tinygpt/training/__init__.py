"""One run: the training loop, its engines, evaluation and the range audit."""
