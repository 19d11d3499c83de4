"""Keeping a command's warnings, for a flow run that begins after them."""

import logging
from collections import deque


class KeptWarnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.records = deque[logging.LogRecord](maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


def kept_warnings() -> list[logging.LogRecord]:
    """The warnings so far, where this process is a command."""
    handlers = logging.getLogger("tinygpt").handlers
    return [record for handler in handlers if isinstance(handler, KeptWarnings) for record in list(handler.records)]
