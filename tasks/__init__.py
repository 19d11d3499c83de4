"""The steps of the flows. Those that a user should see in the UI are Prefect tasks."""
