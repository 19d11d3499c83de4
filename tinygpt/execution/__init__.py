"""Where runs are trained: trainer processes, their pool, and Dask clusters."""
