"""What a flow run's log says beside its tasks' own lines, in the words of the form that started it."""

import ast
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from prefect import get_run_logger
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal
from prefect.logging.handlers import APILogHandler

from tinygpt.reports.text.formatting import visible_lines
from tinygpt.sweeps.spec.decision_rule import RULE_KEYS
from tinygpt.system.errors import kept_warnings
from tinygpt.system.urls import without_secrets

_FIELDS = {"set": "overrides", "from": "start_from", "corpus": "corpora", "context": "contexts", "seeds": "seed"}
"""A flag's field, where a form has none of the flag's own name."""
_COMPARE_FLAGS = {"metric", "maximize", "margin", "baseline", "by", "where"}
_FILE_KEYS = {*RULE_KEYS, "name", "recipe", "seeds", "corpora", "contexts", "validation", "start_from", "device"}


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
    """A flag that has no field becomes its key in the sweep file, or else the command that takes it.

    A command in backticks, and a user's text in quotes, stay as they are.
    """

    def field(found: re.Match[str]) -> str:
        flag, value = found[1] or "", found[2] or ""
        names = [flag.replace("-", "_"), _FIELDS.get(flag, "")]
        if name := next((it for it in names if it in fields), None):
            return name + value
        if (key := next((it for it in names if it in _FILE_KEYS), None)) and "sweep_file" in fields:
            return f"{key}{value} in the sweep file"
        if key or flag in _COMPARE_FLAGS:
            return f"`tinygpt {'compare' if flag in _COMPARE_FLAGS else 'sweep'} {found[0]}`"
        return found[0]

    message = re.sub(r"\b(\w+) \(--([a-z-]+)( N)?\)", _without_own_flag, message)
    return re.sub(r"`[^`]*`|(?<!\w)'[^']*'|(?<![^\s(])--([a-z][a-z-]*)( \d+(?:-\d+)?\b)?", field, message)


def _without_own_flag(found: re.Match[str]) -> str:
    """For a key that is followed by its flag in brackets."""
    return found[1] if found[1] in (found[2].replace("-", "_"), _FIELDS.get(found[2])) else found[0]


def _tidy(record: logging.LogRecord) -> bool:
    """Prefect logs a failure's message twice, once as a Python literal, and a stopped task as an error."""
    if found := re.fullmatch(r"""Finished in state Failed\(('.*'|".*")\)""", record.getMessage()):
        with suppress(ValueError, SyntaxError):
            record.msg, record.args = f"Failed: {visible_lines(ast.literal_eval(found[1]))}", None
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
    for name in ("prefect.task_runs", "prefect.flow_runs"):  # This stays, since a flow's last line follows its end.
        logging.getLogger(name).addFilter(_tidy)
    try:
        yield
    except TerminationSignal:
        get_run_logger().info("Told to stop. Finished runs are kept, and submitting again trains the rest.")
        # The worker sets the state Cancelled only after this process has ended, so Prefect's last line would be wrong.
        logging.getLogger("prefect.flow_runs").addFilter(lambda it: it.getMessage() != "Finished in state Running()")
        raise
    finally:
        logging.getLogger("tinygpt").removeHandler(handler)
