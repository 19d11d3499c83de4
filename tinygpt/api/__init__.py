"""The functions that `tinygpt` exports: `train`, `load` and `results`."""
