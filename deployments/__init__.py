"""When and where flows run: Prefect deployments, their schedules, and the processes of `tinygpt serve`."""
