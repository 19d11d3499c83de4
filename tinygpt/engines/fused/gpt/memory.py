"""Allocating a run's weights and buffers, and describing them to the kernel in the records of layout.py."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygpt.engines.fused.float32.arena import ABSENT, Arena, MatrixPlace, bytes_needed, fill
from tinygpt.engines.fused.float32.grouping import Grouping, round_up
from tinygpt.engines.fused.float32.layout import LANES, LEAST_WEIGHT_BLOCK
from tinygpt.engines.fused.float32.parameters import Parameters, Places, Stored, lay_out_muon, lay_out_parameters
from tinygpt.engines.fused.float32.portable_math import cos_and_sin, exp, log
from tinygpt.engines.fused.gpt import layout
from tinygpt.models.gpt.leanexe import has_leanexe_shape
from tinygpt.models.mup import rate_factors
from tinygpt.models.registry import parameter_count, trained_parameters, weight_shapes
from tinygpt.settings.model import ModelSettings
from tinygpt.settings.run import Settings


class Plan:
    """The sizes of all that a run allocates. Making a plan allocates none of it."""

    def __init__(self, settings: Settings, vocabulary: int) -> None:
        self.settings, self.vocabulary = settings, vocabulary
        model, context = settings.model, settings.context
        self.shapes = weight_shapes(model, vocabulary, context)
        self._mup = rate_factors(model, vocabulary, context)
        self.stored = {
            name: self._stored(name, role) for name, (role, _) in trained_parameters(model, vocabulary, context).items()
        }
        self.grouping = Grouping(context, settings.training.batch_size, parameter_count(model, vocabulary, context))
        self.activations = activation_names(model)
        self.hidden = 0 if model.feedforward == "linear" else model.hidden_width

    def _stored(self, name: str, role: str) -> Stored:
        shape = self.shapes[name]
        treatment = self.settings.optimizer.treatment(name, len(shape), role == "matrix", self._mup)
        return Stored(
            shape,
            (math.prod(shape[:-1]), shape[-1]),
            # The layers that write to the residual stream are stored [in, out], and the others as PyTorch does.
            name.endswith(("attention.weight", "contract.weight")),
            treatment,
            math.sqrt(max(1, shape[0] / shape[-1])) if treatment.uses_muon else 0.0,
            is_tied=name == "token" and self.settings.model.tied_head,
        )

    def lay_out_tables(self, arena: Arena) -> Places:
        model, tokens = self.settings.model, self.grouping.tokens
        pairs = model.head_width // 2 if model.positions == "rotary" else 0
        return {
            "cosines": arena.matrix(pairs, tokens),
            "sines": arena.matrix(pairs, tokens),
            "mask": arena.matrix(self.grouping.score_rows, LANES),
            "columns": arena.matrix(1, tokens),
            "neighbours": arena.matrix(2, tokens),
        }

    def lay_out_worker(self, arena: Arena) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The matrices of `layout.WORKER`, and those of each layer's tape."""
        model, tokens, hidden = self.settings.model, self.grouping.tokens, self.hidden
        width, tallest = model.width, max(3 * model.width, hidden)
        score_rows = self.grouping.score_rows

        def by_token(rows: int) -> MatrixPlace:
            return arena.matrix(rows, tokens)

        def stream() -> MatrixPlace:
            return by_token(round_up(width, LANES))._replace(rows=width)  # with room to be transposed

        def norm(taps: int = model.convolution) -> Places:
            return {"unit": stream(), "inverse_deviation": by_token(1), "convolved": stream() if taps else ABSENT}

        worker: dict[str, Any] = {name: stream() for name in ("residual", "normed", "d_narrow")}
        worker |= {name: by_token(1) for name in ("variance", "scored", "losses", "shifts", "loss_factors")}
        worker |= {name: arena.matrix(score_rows, LANES) for name in ("powers_by_query", "d_scores_by_query")}
        worker |= {name: arena.matrix(tokens, LANES) for name in ("d_scores", "dropped")}
        worker |= {name: arena.matrix(len(self.activations), LANES) for name in ("lows", "highs")}
        worker |= {
            "norm_final": norm(taps=0),
            "branch": stream() if model.dropout else ABSENT,
            "d_wide": by_token(tallest),
            "by_token": arena.matrix(tokens, width),
            "lane_sums": arena.matrix(max(tallest, self.vocabulary, model.convolution * width), LANES),
            "logits": by_token(self.vocabulary),
        }
        tape = [
            {
                "norm1": norm(),
                "qkv": by_token(3 * width),
                "qk_inverse_deviation": by_token(2 * model.heads * model.qk_norm),
                "powers": arena.matrix(model.heads * score_rows, LANES),
                "inverse_total": by_token(model.heads),
                "attended": by_token(width),
                "norm2": norm(),
                "hidden": by_token(hidden),
                "slope": by_token(hidden),
                "gate_slope": by_token(hidden if model.feedforward == "swiglu" else 0),
            }
            for _ in range(model.layers)
        ]
        worker["muon"] = lay_out_muon(self.stored, arena)
        return worker, tape

    def shared_bytes(self) -> int:
        return bytes_needed(lambda arena: (lay_out_parameters(self.stored, arena), self.lay_out_tables(arena)))

    def worker_bytes(self) -> int:
        return bytes_needed(self.lay_out_worker)

    def most_turns(self) -> int:
        """A bound on the turns of one group: one for each block of a matrix's rows, and one for each other part."""
        return 2 + sum(1 + max(shape) // LEAST_WEIGHT_BLOCK for shape in self.shapes.values())


class SharedMemory:
    """What all threads read. `record` is the kernel's `model`."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self.parameters, self._arena = (
            plan,
            Parameters(plan.stored),
            Arena(bytes_needed(plan.lay_out_tables)),
        )
        self._places, tables = self.parameters.places, plan.lay_out_tables(self._arena)
        settings, model = plan.settings, plan.settings.model

        self._layers = np.zeros(model.layers, layout.LAYER)
        for index, layer in enumerate(self._layers):
            fill(layer, {part: self._affine(f"blocks.{index}.{part}") for part in layout.LAYER.names or ()})
        self._write_tables({name: self._arena.view(place) for name, place in tables.items()})

        head = self._parameter("head")
        if model.tied_head:
            head = {"value": self._places["value"]["token"], "gradient": self._places["tied_gradient"]["token"]}
        feedforward = model.activation if model.feedforward == "mlp" else model.feedforward
        self.record: NDArray[Any] = np.zeros((), layout.MODEL)
        description = {
            "context": settings.context,
            "group_windows": plan.grouping.windows,
            "heads": model.heads,
            "layer_count": model.layers,
            "feedforward": layout.FEEDFORWARDS.index(feedforward),
            "centered": model.norm == "layer",
            "qk_norm": model.qk_norm,
            "norm_epsilon": model.norm_epsilon,
            "score_divisor": model.score_divisor,
            "head_scale": 1 / model.widening,
            "attention_dropout": model.dropout,
            "residual_dropout": model.dropout if model.dropout_on == "all" else 0.0,
            **{name: self._parameter(name) for name in ("token", "previous", "pairs", "position")},
            "layers": self._layers,
            "norm_final": self._affine("norm_final"),
            "head": {"weight": head, "bias": self._parameter("head_bias")},
            "query_blocks": plan.grouping.query_blocks,
            **tables,
            "optimizer": self.parameters.optimizer(settings.optimizer, list(plan.stored)),
        }
        fill(self.record, description)

    def _parameter(self, name: str) -> Places:
        return {part: self._places[part].get(name, ABSENT) for part in ("value", "gradient")}

    def _affine(self, name: str) -> dict[str, Places]:
        return {part: self._parameter(f"{name}.{part}") for part in ("weight", "bias")}

    def _write_tables(self, tables: dict[str, NDArray[np.float32]]) -> None:
        grouping, model = self._plan.grouping, self._plan.settings.model
        tables["mask"][:] = grouping.mask()
        tables["columns"][:] = columns = np.arange(grouping.tokens)
        before = columns % grouping.context
        tables["neighbours"][:] = before, np.minimum(grouping.context - 1 - before, columns[::-1])
        if pairs := len(tables["cosines"]):
            speeds = exp(-np.arange(pairs) / pairs * log(np.array([model.rotary_base], np.float64)))
            turns = np.outer(speeds, before) / math.tau
            tables["cosines"][:], tables["sines"][:] = cos_and_sin(turns)


class WorkerMemory:
    """One thread's activations and scratch space. `record` is the kernel's `worker`."""

    def __init__(self, plan: Plan) -> None:
        self._arena = Arena(plan.worker_bytes())
        places, tape = plan.lay_out_worker(self._arena)
        self._tape = np.zeros(len(tape), layout.LAYER_TAPE)
        for record, layer in zip(self._tape, tape, strict=True):
            fill(record, layer)
        self._tokens = np.zeros((2, plan.grouping.tokens), np.int64)
        self.record: NDArray[Any] = np.zeros((), layout.WORKER)
        fill(self.record, places | {"tape": self._tape, "inputs": self._tokens[0], "targets": self._tokens[1]})
        self.lows, self.highs = self._arena.view(places["lows"]), self._arena.view(places["highs"])


def activation_names(model: ModelSettings) -> list[str]:
    """The audited activations: the torch engine's, in the order in which the forward pass shows them."""

    def norm(name: str) -> list[str]:
        return [f"{name}_variance" if model.norm == "layer" else f"{name}_mean_square", name]

    family = model.activation.partition("-")[0]
    feedforward = {
        "linear": [],
        "mlp": [f"{family}_input", f"{family}_output"],
        "swiglu": ["swiglu_input", "swiglu_gate", "swiglu_output"],
    }[model.feedforward]
    attention = ["query", "key", "value", "scores", "attended"]
    first, second = ([*norm(f"norm{it}"), *[f"convolution{it}"] * bool(model.convolution)] for it in (1, 2))
    block = [*first, *attention, "residual1", *second, *feedforward, "residual2"]
    prefixes = [""] if has_leanexe_shape(model) else [f"layer{index}." for index in range(model.layers)]
    return ["embedding", *(prefix + name for prefix in prefixes for name in block), *norm("norm_final"), "logits"]
