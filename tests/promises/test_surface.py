"""A program written against a release keeps working: `surface.json` may gain entries, but not lose or change one."""

import json
import subprocess
import sys

from tests.promises.surface import RECORDED, surface


def test_the_functions_flags_columns_and_defaults_are_as_recorded():
    assert surface() == json.loads(RECORDED.read_text())


def test_every_command_has_help_with_an_example(tinygpt):
    for command in surface()["flags"]:
        assert "Example" in tinygpt(*command.split()[1:], "--help").stdout, command


def test_help_imports_nothing_heavy():
    code = "import sys, tinygpt.cli.main; print({'numpy', 'polars', 'prefect', 'pydantic', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
