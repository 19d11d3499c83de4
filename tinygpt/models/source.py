"""A built-in model as a file of plain PyTorch, for a user to edit. `templates/` has the text for each kind.

The file has only what its settings use. Its sizes are arguments of `Net`, so that a sweep can vary them.
"""

from jinja2 import Environment, PackageLoader, StrictUndefined

from tinygpt.models.bdh.sparsity import FADED, computed_strips, slopes
from tinygpt.settings.model import PAIR_FACTORS, TRUNCATED_STD, ModelSettings

_TORCH_EPSILON = 1e-5


def model_source(model: ModelSettings) -> str:
    environment = Environment(
        loader=PackageLoader("tinygpt.models"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["number"] = _number
    options = ["width", "layers", "heads"] + ["dropout"] * bool(model.dropout)
    return environment.get_template(f"{model.kind}.py.jinja").render(
        model=model,
        options=", ".join(f"{name}={getattr(model, name)}" for name in options),
        epsilon=f", eps={_number(model.norm_epsilon)}" * (model.norm_epsilon != _TORCH_EPSILON),
        truncated_std=TRUNCATED_STD,
        pair_factors=PAIR_FACTORS,
        faded=FADED,
        slopes=slopes(model),
        reads=_tiles_read(model),
    )


def _number(value: float) -> str:
    """As a person would write it: 100 and 1e-6, not 100.0 and 1e-06."""
    return repr(value).removesuffix(".0").replace("e-0", "e-")


def _tiles_read(model: ModelSettings) -> dict[int, list[int]]:
    """Where BDH has `active_tiles`: for each row of tiles, the columns that are active and have not faded."""
    if not (model.active_tiles and model.tile):
        return {}
    strips = computed_strips(model, (max(model.active_tiles)[0] + 1) * model.tile)
    return {
        row: [start // model.tile for run in runs for start in run[:: model.tile]]
        for row, (_, runs) in enumerate(strips)
    }
