"""The Prefect server that tinygpt starts, as a factory for uvicorn."""

import gc
from typing import Any


def create_app() -> Any:
    gc.disable()  # Collecting during these imports would free nothing, and takes a seventh of the start.
    from prefect.server.api import server

    from tinygpt.prefect_server.sqlite import use_immediate_transactions

    use_immediate_transactions()
    app = server.create_app()
    gc.freeze()
    gc.enable()
    return app
