"""Where there is no `fcntl`, as on Windows, every way in says to use WSL."""

import os
import subprocess
import sys

import pytest

from tests.rigs.processes import COMMAND


def without_fcntl(folder, *command):
    (folder / "sitecustomize.py").write_text("import sys\nsys.modules['fcntl'] = None\n")
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(folder)}, capture_output=True, text=True)


@pytest.mark.parametrize("command", [[COMMAND], [sys.executable, "-m", "tinygpt"]])
def test_a_command_says_so_in_one_line(tmp_path, command):
    done = without_fcntl(tmp_path, *command, "--help")
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "WSL" in line


def test_a_program_gets_an_import_error(tmp_path):
    last = without_fcntl(tmp_path, sys.executable, "-c", "from tinygpt.flows import sweep").stderr.splitlines()[-1]
    assert last.startswith("ImportError: tinygpt needs") and "WSL" in last
