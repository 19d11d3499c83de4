"""The Prefect server that tinygpt starts, as a factory for uvicorn."""

import gc
from typing import Any


def create_app() -> Any:
    gc.disable()  # Collecting during these imports would free nothing, and takes a seventh of the start.
    from prefect.server.api import server
    from prefect.settings import get_current_settings

    from tinygpt.prefect_server.report_route import REPORT_ROUTE
    from tinygpt.prefect_server.sqlite import use_immediate_transactions

    use_immediate_transactions()
    app = server.create_app()
    if get_current_settings().server.ui.enabled:
        app.router.routes.insert(0, REPORT_ROUTE)  # Before the UI, which takes every other path.
    gc.freeze()
    gc.enable()
    return app
