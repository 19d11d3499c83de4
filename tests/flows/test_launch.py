"""The settings of the Prefect servers that tinygpt starts."""

from tinygpt.prefect_server import launch


def test_the_recorder_of_tasks_sleeps_between_its_batches():
    """Prefect rounds the interval down to whole seconds, and at 0 the server takes a whole core."""
    for settings in (launch._TUNING, launch._TUNING | launch._TEMPORARY):
        assert float(settings["PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL"]) >= 1
