"""Writing a folder from which anyone can train a stored sweep again."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tinygpt.engines.registry import numerics_version
from tinygpt.settings.run import Settings
from tinygpt.store.plans import find_plans
from tinygpt.store.records import Plan
from tinygpt.store.store import Store
from tinygpt.store.studies import Study
from tinygpt.store.tables.ideas import idea_json
from tinygpt.sweeps.sharing.resolved_file import ResolvedSweep
from tinygpt.system.errors import InputError
from tinygpt.system.paths import scratch_folder, write_whole

SWEEP_FILE = "sweep.toml"


@dataclass(frozen=True)
class Bundle:
    sweep_files: list[Path]
    """In the order in which to submit them: a continued sweep comes before the one that continues it."""
    notes: list[str]


def write_bundle(store: Store, sweep: str | None, folder: Path, *, with_corpora: bool = True) -> Bundle:
    """The folder must be new or empty. Its sweep file appears last.

    For a study that is the sweep in which its champion won, and the record and every idea's files come with it.
    """
    if folder.is_symlink() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise InputError(f"{folder} exists and is no empty folder. Give --output a new one.")
    study = Study(store, sweep) if sweep else None
    if study and study.champions:
        sweep = study.champions[-1].sweep_id
    parts = {Path(): (part := ResolvedSweep(store, find_plans(store, sweep or None)))}
    while part.parent_plan:
        part = parts[Path(*["parent"] * len(parts))] = ResolvedSweep(store, [part.parent_plan], part.parent_name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as unfinished, scratch_folder() as scratch:
            for place, part in parts.items():
                _write(part, Path(unfinished) / place, scratch, with_corpora)
            if study and study.ideas:
                _write_record(study, Path(unfinished))
            for entry in sorted(Path(unfinished).iterdir(), key=lambda it: it.name == SWEEP_FILE):
                shutil.move(entry, folder)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Give --output another folder.") from None
    notes = [note for part in parts.values() for note in (*part.notes, *_changed_numerics(part.plan))]
    if inputs := [name for part in parts.values() for name in part.files.inputs.values()]:
        notes.append(f"Its code reads {', '.join(inputs)}, which whoever submits it must also have.")
    if left_out := [
        str(place / path) for place, part in parts.items() for path in part.files.texts if not with_corpora
    ]:
        notes.append(f"Whoever submits it must first add {', '.join(left_out)}.")
    return Bundle([folder / place / SWEEP_FILE for place in reversed(parts)], list(dict.fromkeys(notes)))


def _write(sweep: ResolvedSweep, folder: Path, scratch: Path, with_corpora: bool) -> None:
    left_out = {} if with_corpora else sweep.files.texts
    for path, content in sweep.files.contents.items():
        if path not in left_out:
            write_whole(folder / path, content(scratch))
    comments = [f"# First submit parent/{SWEEP_FILE}, whose runs this continues.\n"] if sweep.parent_plan else []
    comments += [f"# Add {path}, whose SHA-256 is {sha256}.\n" for path, sha256 in left_out.items()]
    write_whole(folder / SWEEP_FILE, "".join([*comments, sweep.text]).encode())


def _write_record(study: Study, folder: Path) -> None:
    rows = [idea_json(study, idea) for idea in study.ideas]
    write_whole(folder / "ideas.json", json.dumps(rows, indent=1).encode())
    for idea in study.ideas:
        for path, content in idea.version.contents().items():
            inside = ("up" if step == ".." else step for step in path.split("/"))
            write_whole(folder.joinpath("ideas", str(idea.number), *inside), content)


def _changed_numerics(plan: Plan) -> list[str]:
    if all(numerics_version(Settings.model_validate(it.settings)) == it.numerics_version for it in plan.configurations):
        return []
    return ["An engine's numerics have changed since the sweep was trained, so this release gives other run ids."]
