"""`tinygpt try` and `tinygpt ideas`: judging each new idea against the best so far, and the record of that."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tinygpt.cli.options import DaskOption, JsonOption, SetOption, SlurmOption, StoreOption, WorkersOption
from tinygpt.cli.sweep import run_with_flow
from tinygpt.reports.text.formatting import visible, visible_lines
from tinygpt.reports.text.terminal import terminal_page
from tinygpt.system.errors import InputError

if TYPE_CHECKING:
    from tinygpt.store.studies import Study


def try_idea(
    file: Annotated[str, Argument(metavar="FILE", help="The study's sweep file, or the folder of its sweep.toml.")],
    note: Annotated[str | None, Option(metavar="TEXT", help="What the idea is, for the record.")] = None,
    assignments: SetOption = None,
    name: Annotated[str | None, Option(metavar="N", help="The study's name. Default: the file's.")] = None,
    max_seeds: Annotated[int | None, Option(metavar="N", help="The most seeds for its test. Default: 32.")] = None,
    own_length: Annotated[
        bool, Option("--own-length", help="Train it for as long as its file says, not for the champion's FLOPs.")
    ] = False,
    trust_code: Annotated[
        bool, Option("--trust-code", help="Run a champion's stored code that was not tried on this machine.")
    ] = False,
    workers: WorkersOption = None,
    dask: DaskOption = None,
    slurm: SlurmOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Judge a study's files against the best version so far, and keep a winner.

    The first try makes them the champion. Later ones end as kept, discarded, unsure or identical, and all exit with 0.
    Your files are never changed.

    \b
    Example:
      tinygpt try study/sweep.toml --note "mix in the previous token"
    """
    from tinygpt.cli.display.sweep_progress import terminal_progress
    from tinygpt.reports.text.ideas import decision_passage
    from tinygpt.sweeps.spec.request import SweepRequest
    from tinygpt.sweeps.studies.attempt import IdeaSweep, TryOptions

    request = SweepRequest([file], {"name": name}, assignments, store, workers, dask, slurm=slurm)
    options = TryOptions(note, max_seeds, own_length or None, trust_code or None)
    attempt = IdeaSweep(request, options, terminal_progress())

    def show_results() -> None:
        assert attempt.idea
        words = terminal_page([decision_passage(attempt.study, attempt.idea)])
        print(json.dumps(attempt.outcome()) if as_json else words, flush=True)

    run_with_flow(attempt, "try_idea", show_results)
    if not as_json:
        print(visible(f"Report: {attempt.state.store.url}/{attempt.report_key}"))


def ideas(
    study: Annotated[
        str | None, Argument(metavar="STUDY", help="A name, a sweep file or its folder. Default: the newest study.")
    ] = None,
    show: Annotated[
        str | None, Option(metavar="N", help="Show how this idea's files differ from its champion's.")
    ] = None,
    restore: Annotated[
        str | None, Option(metavar="N", help="Put this idea's files back. `best` is the champion.")
    ] = None,
    to: Annotated[Path | None, Option(metavar="DIR", help="With --restore. Default: the study's folder.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the record of `tinygpt try`, or put an idea's files back.

    Restoring loses nothing: a file that was never tried is first moved to a folder beside it.

    \b
    Example:
      tinygpt ideas study --restore best
    """
    from tinygpt.reports.text.ideas import decision_passage, record_table
    from tinygpt.store.tables.ideas import idea_json
    from tinygpt.sweeps.studies import versions

    if show is not None and restore is not None:
        raise InputError("--show and --restore are both given. Keep one.")
    if to and restore is None:
        raise InputError("--to goes with --restore. Add that.")
    found, given_folder = _study_named(study, store)
    if (wanted := show if restore is None else restore) is None:
        rows = [idea_json(found, idea) for idea in found.ideas]
        print(json.dumps(rows) if as_json else terminal_page([record_table(found)]))
        return
    if wanted.strip().lower() == "best" and found.champion:
        idea = found.champion
    elif wanted.strip().isdecimal() and len(wanted) < 10:
        idea = found.idea(int(wanted))
    else:
        raise InputError(f"an idea is a number or `best`, not {wanted[:40]!r}. `tinygpt ideas` lists them.")
    if restore is None:
        words = [visible(idea.note), terminal_page([decision_passage(found, idea)])]
        diff = "\t".join(map(visible_lines, idea.diff.removesuffix("\n").split("\t")))
        print(json.dumps(idea_json(found, idea)) if as_json else "\n\n".join(filter(None, [*words, diff])))
        return
    folder = to.expanduser() if to else given_folder or _folder_of(found)
    changed = list(map(str, versions.restore(found, idea, folder)))
    if as_json:
        print(json.dumps({"idea": idea.number, "folder": str(folder), "changed": changed}))
    else:
        print(visible(f"{folder} has the files of idea {idea.number}. Changed: {', '.join(changed) or 'none'}."))


def _study_named(word: str | None, store: str | None) -> tuple["Study", Path | None]:
    """The study, and its folder if the word or the working folder is that. An edit may have broken its sweep file."""
    from tinygpt.store.store import Store
    from tinygpt.store.studies import Study, find_study, study_names
    from tinygpt.sweeps.studies.versions import name_in

    opened, path = Store.existing(store), Path(os.path.expanduser(word or "."))  # noqa: PTH111
    file = path if os.path.isfile(path) else path / "sweep.toml"  # noqa: PTH113 - pathlib's raises for a long name
    if not (word and Study(opened, word).ideas) and os.path.isfile(file):  # noqa: PTH113
        if (name := name_in(file)) and (study := Study(opened, name)).ideas:
            return study, file.parent
        for study in (Study(opened, it) for it in study_names(opened)):
            if any(Path(it.version.folder, it.version.sweep_file).resolve() == file.resolve() for it in study.ideas):
                return study, file.parent
        word = word and (name or word)
    study = find_study(opened, word)
    sweep_file = study.ideas[-1].version.sweep_file
    if word and os.path.isfile(path / sweep_file):  # noqa: PTH113
        return study, path
    return study, Path() if name_in(Path(sweep_file)) == study.name else None


def _folder_of(study: "Study") -> Path:
    """Where the study was last tried, if its sweep file is still there."""
    version = max(study.ideas, key=lambda idea: idea.decided_at).version
    if version.sweep_file.endswith(".toml") and (Path(version.folder) / version.sweep_file).is_file():
        return Path(version.folder)
    raise InputError(f"{study.name} was last tried in {version.folder}, which no longer has it. Give --to a folder.")
