"""The data that a user's code reads: files and environment variables. Their hashes become part of its snapshot.

Python's audit hook shows every file that is opened through Python. Some libraries open theirs in C or Rust, so a text
that names a file counts too: one in the source or in the options, or one that the code passes to a function or gets
from one while it is imported and built. So does a text in the source that names a variable, or begins its name: `EXP_`.
A variable also counts if the code asks for it by a computed name while it is imported and built.
"""

import ast
import glob
import hashlib
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import source_from_cache
from itertools import islice
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

from tinygpt.own_code.loading import is_users_file
from tinygpt.own_code.snapshots import Snapshot, nodes_that_run
from tinygpt.system.calls import ONE_THREAD
from tinygpt.system.errors import TinyGPTError
from tinygpt.system.paths import file_sha256

_INSTALLED = (
    *("/proc/", "/sys/", "/dev/std", "/dev/fd/", "/etc/", "/bin/", "/usr/bin/", "/usr/lib", "/usr/local/lib"),
    "/usr/share/",
    *(f"{folder}/" for folder in (Path(__file__).parents[1], *map(sysconfig.get_path, ("stdlib", "scripts")))),
)
_COMPILERS = ("/_dynamo/", "/_inductor/", "/triton/", "/numba/")
"""What these read is their own cache."""
_READER = re.compile("read_|scan_|load_dataset|load_from|from_pretrained|dataset")
_OF_A_JOB = ("JOB_ID", "JOBID", "PROCID", "LOCALID", "CPUS_PER_TASK", "CPUS_ON_NODE")
_SET_FOR_TRAINERS = {*ONE_THREAD, "CUDA_VISIBLE_DEVICES", *(f"SLURM_{it}" for it in _OF_A_JOB)}

_read: set[str] = set()
_written: set[str] = set()
_passed: list[str | PurePath] = []
_keys: set[str] = set()
"""What the code has looked up, in `os.environ` among others."""
_variables: Mapping[str, str] = os.environ
"""Once reads are watched, a copy from before the code could change them."""


def watch_reads() -> None:
    """Note the files that a user's code opens from now on. This cannot be undone."""
    global _variables
    _variables = dict(os.environ)

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            path = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100
            if not _is_installed(path) and _is_for_users_code():
                (_written if arguments[2] & os.O_WRONLY else _read).add(path)

    sys.addaudithook(note)


@contextmanager
def watching_arguments() -> Iterator[None]:
    """Where reads are watched, note the texts and paths that a user's code passes to functions and gets from them."""

    def note(value: Any, depth: int) -> None:
        # A bare word is more likely the name of an attribute, as in `self.model = …`.
        if isinstance(value, PurePath) or (isinstance(value, str) and ("." in value or os.sep in value)):
            _passed.append(value)
        elif depth and type(value) in (list, tuple, dict):
            for item in islice(value.values() if isinstance(value, dict) else value, 10_000):
                note(item, depth - 1)

    def trace(frame: FrameType, event: str, value: Any) -> Any:
        if event == "call" and _READER.match(frame.f_code.co_name) and _is_installed(frame.f_code.co_filename):
            callers = (it.f_code for it, _ in traceback.walk_stack(frame.f_back))
            if is_users_file(next(it for it in callers if "wrap" not in it.co_name).co_filename):  # Past decorators.
                _passed.extend(_files_among(frame.f_locals.get(it) for it in frame.f_code.co_varnames[:2]))
        if not (frame.f_back and is_users_file(frame.f_back.f_code.co_filename)):
            return None
        frame.f_trace_lines = False
        if frame.f_code.co_name in ("get", "getenv", "__contains__") and type(key := frame.f_locals.get("key")) is str:
            _keys.add(key)
        note(list(frame.f_locals.values()) if event == "call" else [value], 3)
        return trace

    outer = sys.gettrace()
    sys.settrace(outer if _variables is os.environ else trace)
    try:
        yield
    finally:
        sys.settrace(outer)


def _files_among(arguments: Iterable[object]) -> Iterator[str]:
    """The files in the folders and globs that are given to a library's reader."""
    for argument in arguments:
        if isinstance(argument, str | PurePath) and (path := os.path.expanduser(argument)) and path.isprintable():  # noqa: PTH111
            yield from glob.iglob(f"{glob.escape(path)}/**" if os.path.isdir(path) else path, recursive=True)  # noqa: PTH112, PTH207
        elif isinstance(argument, list | tuple):
            yield from _files_among(argument[:100])


def _is_installed(path: str) -> bool:
    return path.startswith(_INSTALLED) or "/site-packages/" in path or "/dist-packages/" in path


def _is_for_users_code() -> bool:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    is_users = any(map(is_users_file, files)) or threading.get_ident() != threading.main_thread().ident
    return is_users and not any(part in file for file in files for part in _COMPILERS)


def inputs_read(snapshots: Sequence[Snapshot], options: Iterable[str] = ()) -> list[str]:
    """The paths of the files that the code has read here or names, and the variables that it names, as `$NAME`."""
    sources = [source for snapshot in snapshots for source in snapshot.files.values()]
    words = {*options, *(word for source in sources for word in _strings(source))}
    named = {*words, *map(str, _passed)}
    paths = {os.path.abspath(os.path.expanduser(word)) for word in named if word and "\0" not in word}  # noqa: PTH100, PTH111
    for path in _read:
        with suppress(ValueError):  # A module is read from its cache once it has one.
            path = source_from_cache(path)
        paths.add(path)
    files = [it for it in paths - (_written - _read) if os.path.isfile(it) and not _is_installed(it)]  # noqa: PTH113
    reads_variables = any("environ" in source or "getenv" in source for source in sources)
    starts = tuple(word for word in words if word.endswith("_") and word.strip("_"))
    asked_for = words | _keys
    variables = [it for it in _variables.keys() - _SET_FOR_TRAINERS if it in asked_for or it.startswith(starts)]
    return sorted([*files, *(f"${name}" for name in variables if reads_variables)])


def _strings(source: str) -> Iterator[str]:
    nodes = nodes_that_run(ast.parse(source))
    return (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))


def has_written_files() -> bool:
    return bool(_written)


def hash_inputs(inputs: Iterable[str]) -> dict[str, str]:
    """Each input's name, without its folder, by the hash of what it now holds. One that is gone is left out."""
    hashes = {}
    for name in inputs:
        with suppress(OSError, KeyError):
            if name.startswith("$"):
                hashes[hashlib.sha256(os.fsencode(f"{name}={_variables[name[1:]]}")).hexdigest()] = name
            else:
                hashes[file_sha256(Path(name))] = Path(name).name
    return hashes


def check_inputs(
    subject: str,
    snapshots: Sequence[Snapshot],
    early: str = "in the constructor",
    options: Iterable[str] = (),
    *,
    needs_all_files: bool = False,
) -> None:
    """Raise if the code's files or variables differ here from what its snapshots record, as on a worker elsewhere.

    A file at a computed path is known only once the code has run, so only then can it be told to be missing.
    """
    recorded = {sha256: name for snapshot in snapshots for sha256, name in snapshot.inputs.items()}
    names = set(recorded.values())
    here = (it for it in inputs_read(snapshots, options) if it in _read or it.startswith("$") or Path(it).name in names)
    found = hash_inputs([*here, *(it for it in names if it.startswith("$"))])
    missing = {it for it in recorded.items() - found.items() if needs_all_files or it[1].startswith("$")}
    if not (differing := missing | (found.items() - recorded.items())):
        return
    _, name = min(differing)
    if name in names:
        raise TinyGPTError(f"{subject} reads {name}, which has changed or gone since the run was planned")
    if name.startswith("$"):
        raise TinyGPTError(f"{subject} reads {name}, which is set here but was not at planning. Set it in both places.")
    raise TinyGPTError(f"{subject} reads {name} only late, so no id covers it. Read it {early}.")
