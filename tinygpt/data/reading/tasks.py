"""A task as a corpus. Its file names the task and its options, since its examples depend on each run's settings."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tinygpt.data.synthetic import BUILT_IN_TASKS
from tinygpt.own_code.inputs import hash_inputs, inputs_read
from tinygpt.own_code.isolation import try_out
from tinygpt.own_code.loading import allow
from tinygpt.own_code.snapshots import MAIN, Reference, Snapshot, take_snapshot
from tinygpt.own_code.trimming import trimmed
from tinygpt.system.errors import InputError, did_you_mean
from tinygpt.system.paths import starting_folder

TASK = "task:"
TASK_HEADER = b'{"format": "tinygpt-task", "version": 1}\n'


class Task(NamedTuple):
    name: str
    """A built-in task's, or a function's as `task.py:make`."""
    options: dict[str, Any]
    validation_options: dict[str, Any]
    code: Snapshot | None
    """The part of the user's code that the function needs. It is a record, and is never run from here."""

    def to_bytes(self) -> bytes:
        fields = self._asdict() | {"code": self.code and self.code.to_bytes().decode()}
        return TASK_HEADER + json.dumps(fields, sort_keys=True).encode()

    @classmethod
    def from_file(cls, path: Path) -> "Task":
        try:
            task = cls(**(fields := json.loads(path.read_bytes().removeprefix(TASK_HEADER))))
            return task._replace(code=fields["code"] and Snapshot.from_bytes(fields["code"].encode()))
        except (ValueError, TypeError, AttributeError):
            raise InputError("the file of a task is damaged. Name the task itself, as in task:recall.") from None


class TaskCode(NamedTuple):
    """A user's task as they have just given it, which may therefore run."""

    kind: str
    snapshot: Snapshot


def locate_task(name: str, folder: Path) -> str:
    if (name := name.strip()).lower() in BUILT_IN_TASKS:
        return TASK + name.lower()
    if not (reference := Reference.parse(name)).is_valid:
        hint = did_you_mean(name, list(BUILT_IN_TASKS)) or f" Give {', '.join(BUILT_IN_TASKS)}, or file.py:function."
        raise InputError(f"unknown task {name[:80]!r}.{hint}")
    place = str(folder.absolute() / Path(reference.place).expanduser()) if reference.is_file else reference.place
    return TASK + str(reference._replace(place=place))


def task_name(source: str) -> str:
    place, name = Reference.parse(source.removeprefix(TASK))
    return Path(place).stem if name == "make" else name


def read_task(source: str, options: dict[str, Any], validation_options: dict[str, Any]) -> tuple[Task, TaskCode | None]:
    """`source` comes from `locate_task`."""
    if (kind := source.removeprefix(TASK)) in BUILT_IN_TASKS:
        return Task(kind, options, validation_options, None), None
    reference = Reference.parse(kind)
    snapshot = take_snapshot(reference, starting_folder(), is_trimmed=True)
    words = [it for it in (*options.values(), *validation_options.values()) if isinstance(it, str)]
    inputs = try_out({kind: allow(snapshot)}, _inputs, kind, snapshot, words)
    recorded = snapshot = replace(snapshot, inputs=hash_inputs(inputs))
    if reference.is_file:  # Neither the file's name nor the lines that were left blank are part of the task.
        source = trimmed(snapshot.files[MAIN], reference.name, keeps_line_numbers=False)
        recorded = replace(snapshot, files=snapshot.files | {MAIN: source})
        reference = reference._replace(place="task.py")
    return Task(str(reference), options, validation_options, recorded), TaskCode(kind, snapshot)


def _inputs(kind: str, snapshot: Snapshot, words: list[str]) -> list[str]:
    from tinygpt.own_code.building import loaded

    loaded(kind, snapshot.sha256)
    return inputs_read([snapshot], words)
