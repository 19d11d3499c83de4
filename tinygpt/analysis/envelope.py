"""The range audit across runs: how large each activation gets, which runs stand out, and what formats would hold it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from tinygpt.analysis.caveats import counted
from tinygpt.analysis.groups import Group
from tinygpt.analysis.selection import Selection
from tinygpt.analysis.text import SAMPLED, aligned, bullet, wrapped

LARGEST = {"float16": 65504.0, "float8_e4m3": 448.0, "float8_e5m2": 57344.0}

# An outlier's peak is at least twice its group's median, and this many robust standard deviations above it in log.
_OUTLYING = 4
_MAD_TO_STD = 1.4826
_FEWEST_RUNS = 5
_MOST_SHOWN = 10


@dataclass(frozen=True)
class Envelope:
    title: str
    runs: int
    activations: pl.DataFrame
    """`activation`, `runs`, `min`, `max`, `peak` (the greatest magnitude), `median_peak`, `peak_run_id`, and for each
    format of LARGEST its `_headroom`: the factor by which the peak could grow before overflowing."""
    outliers: pl.DataFrame
    """One row a run, worst first: `run_id`, `corpus`, `group`, `seed`, `activation`, `peak`, `times_median`."""
    largest_weight: dict[str, Any] | None
    """`value`, `run_id` and the headrooms."""


def envelope(selection: Selection, groups: Sequence[Group]) -> Envelope:
    """Over the groups' completed runs. A run is an outlier only against its own group."""
    homes = pl.DataFrame(
        [(run.run_id, group.corpus, group.label, run.seed) for group in groups for run in group.completed],
        schema={"run_id": pl.String, "corpus": pl.String, "group": pl.String, "seed": pl.Int64},
        orient="row",
    ).unique("run_id", keep="first")
    peak = pl.col("peak")
    ranges = (
        selection.audits.join(homes.lazy(), on="run_id", maintain_order="left")
        .with_columns(peak=pl.max_horizontal(pl.col("min").abs(), pl.col("max").abs()))
        .collect()
    )
    activations = (
        ranges.group_by("activation", maintain_order=True)
        .agg(
            pl.len().cast(pl.Int64).alias("runs"),
            pl.col("min").min(),
            pl.col("max").max(),
            peak.max(),
            median_peak=peak.median(),
            peak_run_id=pl.col("run_id").sort_by("peak").last(),
        )
        .with_columns(_headrooms(peak))
    )
    weights = (
        selection.runs.join(homes, on="run_id", how="semi")
        .select(pl.col("extra").str.json_path_match("$.largest_weight").cast(pl.Float64).alias("value"), "run_id")
        .drop_nulls()
        .top_k(1, by="value")
        .with_columns(_headrooms(pl.col("value")))
    )
    largest = weights.row(0, named=True) if weights.height else None
    return Envelope(selection.title, ranges["run_id"].n_unique(), activations, _outliers(ranges), largest)


def _headrooms(peak: pl.Expr) -> list[pl.Expr]:
    return [pl.when(peak > 1e-300).then(top / peak).alias(f"{name}_headroom") for name, top in LARGEST.items()]


def _outliers(ranges: pl.DataFrame) -> pl.DataFrame:
    peers = ("corpus", "group", "activation")
    excess = pl.col("excess")
    return (
        ranges.filter(pl.col("peak") > 0)
        .with_columns(times_median=pl.col("peak") / pl.col("peak").median().over(peers))
        .with_columns(excess=pl.col("times_median").log())
        .filter(
            pl.len().over(peers) >= _FEWEST_RUNS,
            pl.col("times_median") >= 2,
            excess > _OUTLYING * _MAD_TO_STD * excess.abs().median().over(peers),
        )
        .sort("times_median", "run_id", descending=True)
        .unique("run_id", keep="first", maintain_order=True)
        .select("run_id", "corpus", "group", "seed", "activation", "peak", "times_median")
    )


def times(factor: float | None) -> str:
    """A headroom as text."""
    if factor is None:
        return "-"
    return "overflows" if factor < 1 else f"{factor:.1f}×" if factor < 100 else f"{min(factor, 1e6):,.0f}×"


def findings(found: Envelope) -> list[str]:
    """What the envelope shows, in sentences."""
    sentences = []
    if found.runs:
        top = found.activations.sort("peak").row(-1, named=True)
        sentences.append(
            f"The largest activation is {top['activation']}, {top['peak']:.4g} in run {top['peak_run_id']}."
        )
        for name, title in (("float16", "float16"), ("float8_e4m3", "float8 (E4M3)")):
            over = found.activations.filter(pl.col("peak") > LARGEST[name])["activation"]
            spare = top[f"{name}_headroom"]
            if len(over):
                sentences.append(
                    f"Unscaled, {title} would overflow in {', '.join(over.head(5))}{', …' * (len(over) > 5)}."
                )
            elif spare:
                sentences.append(f"Every activation fits {title}, with a headroom of {times(spare)}.")
    if weight := found.largest_weight:
        sentences.append(
            f"The largest weight is {weight['value']:.4g}, in run {weight['run_id']} "
            f"(float16: {times(weight['float16_headroom'])}; float8: {times(weight['float8_e4m3_headroom'])})."
        )
    if found.runs >= _FEWEST_RUNS and found.outliers.is_empty():
        sentences.append("No run stands out from its group.")
    return [*sentences, SAMPLED]


def as_terminal(found: Envelope) -> str:
    lines = wrapped(f"Activation ranges over {counted(found.runs, 'run')} of {found.title}, and their headroom")
    rows = [
        [
            row["activation"],
            *(f"{row[key]:.4g}" for key in ("min", "max", "median_peak")),
            *(times(row[f"{name}_headroom"]) for name in ("float16", "float8_e4m3")),
        ]
        for row in found.activations.iter_rows(named=True)
    ]
    lines += [*aligned(["activation", "min", "max", "median peak", "float16", "float8"], rows), ""]
    if found.outliers.height:
        lines.append(f"{counted(found.outliers.height, 'outlying run')}:")
        for row in found.outliers.head(_MOST_SHOWN).iter_rows(named=True):
            lines += bullet(
                "{run_id} ({group}, seed {seed}): {activation} reaches {peak:.4g}, "
                "{times_median:.1f}× its group's median".format(**row)
            )
        lines += ["--json lists them all.", ""] if found.outliers.height > _MOST_SHOWN else [""]
    return "\n".join(lines + [line for sentence in findings(found) for line in bullet(sentence)])


def as_json(found: Envelope) -> str:
    facts = {"sweep": found.title, "runs": found.runs, "activations": found.activations.to_dicts()}
    facts |= {"outliers": found.outliers.to_dicts(), "largest_weight": found.largest_weight, "notes": findings(found)}
    return json.dumps(facts, indent=2, allow_nan=False)
