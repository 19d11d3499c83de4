"""The `tinygpt` command: its subcommands, and how errors end it."""

import logging
import os
import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from tinygpt.errors import TinyGPTError

app = typer.Typer(
    help="Train many small language models, keep every run, and learn which differences are real.",
    epilog="Example: tinygpt sweep --corpus builtin:prose --context 4 --context 16 --seeds 0-7",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for name in "sweep train runs compare report sample audit export describe serve deploy verify prune".split():
    if find_spec(f"tinygpt.cli.{name}"):
        app.command()(getattr(import_module(f"tinygpt.cli.{name}"), name))


@app.callback()
def _group() -> None:
    pass


def main() -> None:
    logging.getLogger("tinygpt").addHandler(logging.StreamHandler())
    logging.getLogger("tinygpt").propagate = False
    try:
        app(prog_name="tinygpt")
    except TinyGPTError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
