"""Finding or starting a Prefect server, and running flows against it."""
