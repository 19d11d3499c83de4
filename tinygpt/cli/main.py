"""The `tinygpt` command: its subcommands, and how errors end it."""

import gc
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Annotated

import typer

from tinygpt.cli.audit import audit
from tinygpt.cli.compare import compare
from tinygpt.cli.describe import describe
from tinygpt.cli.evaluate import evaluate
from tinygpt.cli.export import export
from tinygpt.cli.ideas import ideas, try_idea
from tinygpt.cli.listings import runs, sweeps
from tinygpt.cli.new import new
from tinygpt.cli.report import report
from tinygpt.cli.sample import sample
from tinygpt.cli.scaling import scaling
from tinygpt.cli.schedule import schedule
from tinygpt.cli.serve import deploy, serve
from tinygpt.cli.sharing import bundle, track
from tinygpt.cli.sweep import sweep
from tinygpt.cli.train import train
from tinygpt.cli.upkeep import prune, verify
from tinygpt.reports.text.formatting import visible_lines
from tinygpt.system.errors import KeptWarnings, TinyGPTError
from tinygpt.system.urls import without_secrets
from tinygpt.system.version import RELEASE

app = typer.Typer(
    help="Train many small language models, keep every run, and learn which differences are real.",
    epilog="Example: tinygpt sweep --corpus builtin:prose --context 4 --context 16 --seeds 0-7",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for command in (
    new,
    try_idea,
    ideas,
    sweep,
    train,
    sweeps,
    runs,
    compare,
    scaling,
    evaluate,
    report,
    sample,
    audit,
    export,
    bundle,
    track,
    describe,
    serve,
    deploy,
    verify,
    prune,
):
    app.command("try" if command is try_idea else None)(command)
app.add_typer(schedule, name="schedule")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tinygpt {RELEASE}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """The options that stand before a command."""


class _PlainText(logging.Formatter):
    """A warning may quote a user's names and URLs. It must neither steer the terminal nor show a token."""

    def format(self, record: logging.LogRecord) -> str:
        return visible_lines(without_secrets(super().format(record)))


def _run() -> int:
    try:
        app(prog_name="tinygpt")
    except SystemExit as ending:
        return int(ending.code or 0)
    except TinyGPTError as error:
        print(visible_lines(f"error: {error}"), file=sys.stderr)
        return error.exit_status
    except OSError as error:
        print(visible_lines(f"error: {error}"), file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "can't start new thread" not in str(error):
            raise
        print("error: out of memory or threads. Raise `ulimit -v` and `ulimit -u`, or free memory.", file=sys.stderr)
        return 1
    return 0


def _interrupt_again(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that is raised in a finalizer, and would so drop a Ctrl-C."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGTERM]).start()
    else:
        sys.__unraisablehook__(unraisable)


def main() -> None:
    sys.unraisablehook = _interrupt_again
    gc.set_threshold(20_000)  # At the default, collecting takes a seventh of the time of the imports.
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainText())
    logging.getLogger("tinygpt").addHandler(handler)
    logging.getLogger("tinygpt").addHandler(KeptWarnings())
    logging.getLogger("tinygpt").setLevel(logging.INFO)
    logging.getLogger("tinygpt").propagate = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = _run()
    if "prefect" in sys.modules:
        # Prefect's exit handlers wait for a server that may be gone; what was queued for a live one has been sent.
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
