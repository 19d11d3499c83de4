"""The flows' parameters: what Python callers may pass, and the flat field that the UI's form shows for each."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Annotated, Any

from pydantic import WithJsonSchema

from tinygpt.analysis.grouping.metrics import BUILT_IN
from tinygpt.analysis.verdicts.comparison import DEFAULT_MARGIN
from tinygpt.analysis.verdicts.series import DEFAULT_MAX_SEEDS
from tinygpt.settings.resolve import recipe_names


def _field(kind: str, description: str, **schema: Any) -> WithJsonSchema:
    return WithJsonSchema({"type": kind, "description": description, **schema})


_Path = str | PathLike[str]

_SWEEP_FILE = _field("string", "A sweep file's path. The other fields override it.")
SweepFile = Annotated[_Path | None, _SWEEP_FILE]
SweepFiles = Annotated[_Path | list[_Path] | None, _SWEEP_FILE]
Name = Annotated[str | None, _field("string", "The name to compare by. Default: the file's, or sweep.")]
Recipe = Annotated[str | None, _field("string", "The model and its training. Default: leanexe.", enum=recipe_names())]
Seeds = Annotated[str | int | Sequence[int] | None, _field("string", "Such as 0-15, 7 or 1,2,10-12.")]
Seed = Annotated[int | None, _field("integer", "Default: the recipe's.")]
Corpora = Annotated[
    Sequence[_Path | Mapping[str, str]] | _Path | None,
    _field("array", "Files, folders, globs, URLs or names. Default: builtin:prose.", items={"type": "string"}),
]
Corpus = Annotated[_Path | None, _field("string", "A file, folder, glob, URL or name. Default: builtin:prose.")]
Contexts = Annotated[
    Sequence[int] | int | None, _field("array", "Context sizes. Default: the recipe's.", items={"type": "integer"})
]
Context = Annotated[int | None, _field("integer", "The context size. Default: the recipe's.")]
Steps = Annotated[int | None, _field("integer", "Optimizer updates per run. Default: the recipe's.")]
Overrides = Annotated[
    Mapping[str, Any] | Sequence[str] | None,
    _field("array", "Settings as KEY=VALUE, such as optimizer.learning_rate=3e-3.", items={"type": "string"}),
]
StoreLocation = Annotated[_Path | None, _field("string", "A folder or an s3:// URL for the results.")]
Workers = Annotated[int | None, _field("integer", "Runs at once. Default: one per core.")]
Dask = Annotated[str | None, _field("string", "A Dask scheduler's address, to train there: tcp://HOST:8786.")]
Slurm = Annotated[
    int | None, _field("integer", "Train in up to this many Slurm jobs, as the file's [slurm] describes.")
]
UntilDecided = Annotated[
    bool | None, _field("boolean", "Add seeds to the groups that have no verdict yet, in rounds. Needs max_seeds.")
]
MaxSeeds = Annotated[int | None, _field("integer", "With until_decided: the most seeds that a group gets.")]
Baseline = Annotated[
    str | Sequence[str] | Mapping[str, Any] | None,
    _field("string", "The group to compare with, such as context=4. Default: the first value of each axis."),
]
Metric = Annotated[
    str | None,
    _field(
        "string",
        f"{', '.join(BUILT_IN)}, or a metric of your model. "
        "Default: validation_loss, or bits_per_byte where contexts or tokenizers differ.",
    ),
]
Maximize = Annotated[bool | None, _field("boolean", "Higher values of the metric are better. Default: for accuracies.")]
Margin = Annotated[float | None, _field("number", f"Differences up to this are equivalent. Default: {DEFAULT_MARGIN}.")]
Validation = Annotated[_Path | None, _field("string", "A text to validate on. Default: the end of each corpus.")]
StartFrom = Annotated[
    _Path | None, _field("string", "A checkpoint or run to start from, or a sweep whose runs to continue.")
]
Where = Annotated[
    str | Sequence[str] | Mapping[str, Any] | None,
    _field("string", "If start_from is a sweep: continue only its runs with this value, such as context=64."),
]
TrustCode = Annotated[bool | None, _field("boolean", "With start_from: run the model's code that was stored with it.")]
Note = Annotated[str | None, _field("string", "What the idea is, for the record.")]
IdeaSeeds = Annotated[int | None, _field("integer", f"The most seeds for its test. Default: {DEFAULT_MAX_SEEDS}.")]
OwnLength = Annotated[
    bool | None, _field("boolean", "Train the idea for as long as its file says, not for the champion's FLOPs.")
]
TrustChampion = Annotated[
    bool | None, _field("boolean", "Run a champion's stored code that was not tried on this machine.")
]
Night = Annotated[str | None, _field("string", "The night to train, as 2031-05-17. Default: the scheduled date.")]
Sweep = Annotated[str | None, _field("string", "A sweep's name or id. Default: the newest.")]
