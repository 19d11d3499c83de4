"""What a flow run's log says beside its tasks' own lines, in the words of the form that started it."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from prefect import get_run_logger
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal
from prefect.logging.handlers import APILogHandler

from tinygpt.system.kept_warnings import kept_warnings
from tinygpt.system.urls import without_secrets

_FIELDS = {"set": "overrides", "from": "start_from", "corpus": "corpora", "context": "contexts", "seeds": "seed"}
"""A flag's field, where a form has none of the flag's own name."""


def is_deployed() -> bool:
    """Whether a worker runs this flow. Otherwise a command or a user's own program has called it."""
    context = FlowRunContext.get()
    return bool(context and context.flow_run and context.flow_run.deployment_id)


def in_form_words(message: str) -> str:
    """In a deployed flow run, the message with the form's fields in place of the command's flags."""
    context = FlowRunContext.get()
    if context and context.flow and is_deployed():
        return with_fields(message, context.flow.parameters.properties)
    return message


def with_fields(message: str, fields: Collection[str]) -> str:
    """A command in backticks, and a user's text in quotes, stay as they are."""

    def field(found: re.Match[str]) -> str:
        name = (found[1] or "").replace("-", "_")
        return next((it for it in (name, _FIELDS.get(name)) if it in fields and it), found[0])

    worded = re.sub(r"`[^`]*`|(?<!\w)'[^']*'|(?<![^\s(])--([a-z][a-z-]*)", field, message)
    return re.sub(r"\b(\w+) \(\1( N)?\)", r"\1", worded)  # A key that was followed by its flag.


def _tidy_task_line(record: logging.LogRecord) -> bool:
    """Prefect logs a failed task's message twice, once with an empty traceback, and a stopped task as an error."""
    if str(record.msg).startswith("Finished in state Cancelled"):
        record.levelno, record.levelname = logging.INFO, "INFO"
    return not str(record.msg).startswith("Task run failed with state")


@contextmanager
def page_log() -> Iterator[None]:
    """Send the library's warnings to the flow run's log, those of the command's planning included, and a stop."""

    def worded(record: logging.LogRecord) -> bool:
        if FlowRunContext.get() is not context:
            return False
        record.msg, record.args = in_form_words(without_secrets(record.getMessage())), None
        return True

    context, handler = FlowRunContext.get(), APILogHandler(logging.WARNING)
    handler.addFilter(worded)
    for record in kept_warnings():
        get_run_logger().warning("%s", without_secrets(record.getMessage()))
    logging.getLogger("tinygpt").addHandler(handler)
    logging.getLogger("prefect.task_runs").addFilter(_tidy_task_line)
    try:
        yield
    except TerminationSignal:
        get_run_logger().info("Told to stop. Finished runs are kept, and submitting again trains the rest.")
        # The worker sets the state Cancelled only after this process has ended, so Prefect's last line would be wrong.
        logging.getLogger("prefect.flow_runs").addFilter(lambda it: it.getMessage() != "Finished in state Running()")
        raise
    finally:
        logging.getLogger("tinygpt").removeHandler(handler)
        logging.getLogger("prefect.task_runs").removeFilter(_tidy_task_line)
