"""Training on Slurm: what a sweep asks for, the jobs that it keeps, and the Dask worker in each."""
