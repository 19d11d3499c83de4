"""Making the writers of a Prefect server wait their turn on SQLite."""

from contextlib import AbstractAsyncContextManager
from typing import Any

from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.dependencies import set_database_config
from prefect.settings import PREFECT_SERVER_DATABASE_CONNECTION_URL


class _ImmediateTransactions(AioSqliteConfiguration):
    """Takes the write lock when a transaction begins.

    Most of Prefect's transactions read first and write later. If another commits in between, SQLite fails the write at
    once, whatever its timeout, and the server answers 503. Prefect's Python client then tries again; the UI does not.
    """

    def begin_transaction(self, session: Any, with_for_update: bool = False) -> AbstractAsyncContextManager[Any]:  # type: ignore[override]
        return super().begin_transaction(session, with_for_update=True)


def use_immediate_transactions() -> None:
    """Call this before the server is created. It does nothing for PostgreSQL."""
    if (url := PREFECT_SERVER_DATABASE_CONNECTION_URL.value()).startswith("sqlite"):
        set_database_config(_ImmediateTransactions(connection_url=url))
