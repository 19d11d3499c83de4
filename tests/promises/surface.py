"""Describes all that programs can depend on. After an addition, `python -m tests.promises.surface` records it.

That rewrites `surface.json` only. `surface-v1.json` is what the first release offered, and is never rewritten.
"""

import inspect
import json
from pathlib import Path

from typer.main import get_command

import tinygpt
from tinygpt.analysis.verdicts.comparison import COLUMNS
from tinygpt.api.load import TrainedModel
from tinygpt.api.results import Results
from tinygpt.cli.main import app
from tinygpt.settings.resolve import fields, recipe_names
from tinygpt.store.tables import ideas
from tinygpt.store.tables.schemas import SCHEMAS

RECORDED = Path(__file__).with_name("surface.json")


def _flags(command, name):
    yield name, " ".join(sorted(word for parameter in command.params for word in parameter.opts if word[0] == "-"))
    for word, inner in getattr(command, "commands", {}).items():
        yield from _flags(inner, f"{name} {word}")


def _signature(function):
    signature = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=plain, return_annotation=signature.empty))


def surface():
    functions = {name: getattr(tinygpt, name) for name in tinygpt.__all__ if name != "flows"}
    functions |= {f"flows.{name}": getattr(tinygpt.flows, name).fn for name in tinygpt.flows.__all__}
    for kind in (Results, TrainedModel):
        methods = inspect.getmembers(kind, inspect.isfunction)
        functions |= {f"{kind.__name__}.{name}": method for name, method in methods if name[0] != "_"}
    tables = SCHEMAS | {"compare": COLUMNS, "ideas": ideas.SCHEMA}
    return {
        "functions": {name: _signature(function) for name, function in functions.items()},
        "flags": dict(_flags(get_command(app), "tinygpt")),
        "columns": {name: [f"{column}: {kind}" for column, kind in schema.items()] for name, schema in tables.items()},
        "defaults": {key: repr(info.default) for key, info in fields().items()},
        "recipes": recipe_names(),
    }


if __name__ == "__main__":
    RECORDED.write_text(json.dumps(surface(), indent=1) + "\n")
