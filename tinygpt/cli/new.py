"""`tinygpt new`: a recipe's model as a file to edit, and a sweep file that trains it as the recipe would."""

import glob
import json
import math
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tinygpt.cli.options import JsonOption
from tinygpt.reports.text.formatting import visible
from tinygpt.settings.layers import Layer, as_toml
from tinygpt.system.errors import InputError
from tinygpt.system.paths import write_whole

if TYPE_CHECKING:
    from tinygpt.settings.model import ModelSettings
    from tinygpt.settings.run import Settings

_SWEEP_FILE = """\
# Give this to `tinygpt try` before you edit model.py, and after each edit. The best version so far is kept.
name = {name}
recipe = {recipe}  # everything but the model: the tokenizer, batches, optimizer and schedule
corpora = [{corpus}]
seeds = "0-7"  # for `tinygpt sweep`; `tinygpt try` chooses its own

[model]
kind = "model.py:Net"
# options = {{ width = {width} }}  # any argument of Net
{mup}"""


def new(
    folder: Annotated[Path, Argument(metavar="DIR", help="The folder to write to. Its name is the sweep's.")],
    recipe: Annotated[str, Option(metavar="R", help="A recipe's name or file.")] = "speedrun-3",
    corpus: Annotated[str, Option(metavar="C", help="A file, folder, glob, URL or name.")] = "builtin:prose",
    as_json: JsonOption = False,
) -> None:
    """Write a recipe's model as plain PyTorch to edit, with a sweep file that trains it.

    AGENTS.md, beside them, tells a coding agent how to try ideas on it.

    Example: tinygpt new study --recipe speedrun-3 --corpus builtin:prose
    """
    from tinygpt.models.source import model_source
    from tinygpt.settings.resolve import resolve

    settings = resolve([Layer({"recipe": recipe}, "--recipe")])
    if settings.model.is_own:
        raise InputError(f"--recipe {recipe} already has your own model, {settings.model.kind}. Edit that file.")
    folder = Path(os.path.expanduser(folder))  # noqa: PTH111
    model, sweep = folder / "model.py", folder / "sweep.toml"
    texts = {model: model_source(settings.model), sweep: _sweep_file(folder, recipe.strip(), corpus.strip(), settings)}
    if not os.path.lexists(instructions := folder / "AGENTS.md"):  # A project may have its own.
        texts[instructions] = _instructions(folder)
    try:
        files = {path: text.encode() for path, text in texts.items()}
    except UnicodeEncodeError:
        raise InputError("a sweep file cannot name a path that is not UTF-8. Rename it.") from None
    if taken := [path for path in files if os.path.lexists(path)]:
        raise InputError(f"{taken[0]} exists, and is left as it is. Choose another folder.")
    try:
        for path, content in files.items():
            write_whole(path, content, replace=False)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    if as_json:
        page = str(instructions) if instructions in files else None
        print(json.dumps({"model": str(model), "sweep": str(sweep), "instructions": page}))
    else:
        command = shlex.join(["tinygpt", "try", "./" * str(sweep).startswith("-") + str(sweep)])
        print(visible(f"Wrote {model} and {sweep}. Train the baseline:"))
        print(visible(f"  {command}"))
        print("Then edit the model, and give the same command again for a verdict.")
        if instructions in files:
            print(visible(f"{instructions} tells a coding agent how to do that."))


def _instructions(folder: Path) -> str:
    """Its commands run in the folder, and name the store that the user's own would use from here."""
    from jinja2 import Template

    from tinygpt.store.store import locate_store

    store = locate_store(None)
    place = store if "://" in store or os.environ.get("TINYGPT_STORE") else os.path.relpath(store, folder.resolve())
    ending = ["sweep.toml", "--store", place, "--json"]
    commands = {word: shlex.join(["tinygpt", word, *ending]) for word in ("try", "ideas")}
    page = Path(__file__).with_name("AGENTS.md.jinja").read_text(encoding="utf-8")
    return str(Template(page, keep_trailing_newline=True).render(name=folder.resolve().name, **commands))


def _sweep_file(folder: Path, recipe: str, corpus: str, settings: "Settings") -> str:
    from tinygpt.data.reading.builtin import NAMED
    from tinygpt.data.reading.corpora import locate
    from tinygpt.data.reading.tasks import TASK
    from tinygpt.own_code.snapshots import Reference
    from tinygpt.settings.model import ModelSettings
    from tinygpt.sweeps.spec.corpus_entries import checked_name

    if (found := locate(corpus, Path.cwd())).startswith(TASK):
        if (reference := Reference.parse(corpus[len(TASK) :])).is_file:
            corpus = TASK + str(reference._replace(place=_seen_from(folder, reference.place)))
    elif "://" not in found and found not in NAMED:
        if not os.path.lexists(found) and not any(glob.iglob(found, recursive=True)):  # noqa: PTH207
            raise InputError(f"--corpus {corpus} does not exist. Give a path, a URL or one of: {', '.join(NAMED)}.")
        corpus = _seen_from(folder, corpus)
    text = _SWEEP_FILE.format(
        name=as_toml(checked_name(folder.resolve().name)),
        recipe=as_toml(_seen_from(folder, recipe) if recipe.lower().endswith(".toml") else settings.recipe),
        corpus=as_toml(corpus),
        width=2 * settings.model.width,
        mup=_mup_lines(settings.model),
    )
    if settings.optimizer.schedule == "noam":
        assumed = ModelSettings().width
        text += f"\n[optimizer]  # The recipe's rates, since noam takes the width of your own model as {assumed}.\n"
        for key in ["learning_rate"] + ["muon_learning_rate"] * (settings.optimizer.kind == "muon"):
            text += (
                f"{key} = {getattr(settings.optimizer, key) * math.sqrt(assumed / settings.model.base_model.width)}\n"
            )
    return text


def _mup_lines(model: "ModelSettings") -> str:
    if model.kind != "gpt":
        return ""
    line = f"base_width = {model.base_model.width}  # muP: carry the rates from this width to others\n"
    return line if model.base_width else f"# {line}"


def _seen_from(folder: Path, path: str) -> str:
    """A path in a sweep file starts at that file, not at the working folder."""
    if path.startswith(("/", "~")):
        return path
    return os.path.relpath(Path(path).parent.resolve() / Path(path).name, folder.resolve())
