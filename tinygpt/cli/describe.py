"""`tinygpt describe`: the recipes, and what one of them would train."""

import json
from typing import Annotated, Any

from typer import Option

from tinygpt.cli.options import DeviceOption, EngineOption, JsonOption, RecipeOption, SetOption, StepsOption, run_layers
from tinygpt.cli.train import BatchSizeOption, ConfigOption, ContextOption
from tinygpt.reports.text.formatting import visible
from tinygpt.reports.text.terminal import print_table
from tinygpt.system.paths import scratch_folder


def describe(
    recipe: RecipeOption = None,
    corpus: Annotated[
        str | None, Option("--corpus", metavar="C", help="Take the vocabulary and the epoch's length from a corpus.")
    ] = None,
    context: ContextOption = None,
    steps: StepsOption = None,
    batch_size: BatchSizeOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    engine: EngineOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a recipe's settings, layers, FLOPs and memory.

    With no recipe, it describes the default one and lists the others.

    \b
    Example:
      tinygpt describe --recipe nanogpt-cpu --corpus builtin:prose --set model.layers=6
    """
    from tinygpt.data.datasets import prepare_dataset
    from tinygpt.data.reading.sources import read_for_run
    from tinygpt.settings.resolve import builtin_recipe, recipe_names, resolve, warn_of_replaced_values
    from tinygpt.training import description
    from tinygpt.training.checks import check_dataset, resolve_auto, with_fallback

    flags = {"--recipe": recipe, "--context": context, "--engine": engine, "--device": device}
    layers = run_layers(config, assignments, flags | {"--steps": steps, "--batch-size": batch_size})
    warn_of_replaced_values(layers)
    asked, dataset = resolve(layers), None
    settings = resolve_auto(asked)
    if corpus is not None:
        with scratch_folder() as scratch:
            text, found = read_for_run(corpus, layers, scratch)
            dataset = prepare_dataset(text, resolve_auto(asked := resolve([*layers, found])), scratch)
    settings = with_fallback(asked, lambda it: description.vocabulary_of(it, dataset))
    if dataset:
        check_dataset(settings, dataset, text.name)
    facts = description.describe(settings, dataset)
    facts["recipes"] = {name: builtin_recipe(name).values["description"] for name in recipe_names()}
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        _print(facts, with_recipes=not any("recipe" in layer.values for layer in layers))


def _print(facts: dict[str, Any], *, with_recipes: bool) -> None:
    from tinygpt.settings.layers import flatten
    from tinygpt.settings.resolve import field_of

    settings = flatten(facts["settings"]).items()
    changed = [[key, json.dumps(it)] for key, it in settings if not (field := field_of(key)) or it != field.default]
    print_table(["setting (all others are at their default)", "value"], changed)
    print()
    sizes = [
        [size["name"], str(size["shape"] or ""), f"{size['parameters']:,}", f"{size['flops_per_step']:,}"]
        for size in [*facts["layers"], facts | {"name": "total", "shape": ""}]
    ]
    print_table(["layer", "shape", "parameters", "FLOPs per step"], sizes, right=["parameters", "FLOPs per step"])
    print()
    updates = [["" if value is None else str(value) for value in row.values()] for row in facts["updates"]]
    print_table(["parameter", "role", "optimizer", "peak rate", "weight decay"], updates)
    print("", *map(visible, _summary(facts)), sep="\n")
    if with_recipes:
        print()
        print_table(["recipe", "what it is"], list(facts["recipes"].items()))


def _summary(facts: dict[str, Any]) -> list[str]:
    from tinygpt.system.limits import available_memory, readable_bytes

    is_assumed = facts["training_tokens"] is None and facts["settings"]["data"]["tokenizer"] not in ("bytes", "file")
    available = available_memory()
    lines = [
        "{recipe}: {parameters:,} parameters; {engine} engine, {device}, {precision}".format(**facts),
        f"vocabulary: {facts['vocabulary']:,}" + (" (assumed; give --corpus for the real one)" if is_assumed else ""),
        f"memory: about {readable_bytes(facts['memory_bytes'])}, of {readable_bytes(available)} available"
        + (", so it would be refused" if facts["memory_bytes"] > available else ""),
    ]
    if facts["uncounted_work"]:
        lines.append("work that the FLOPs leave out: about {uncounted_work:.0%} more".format(**facts))
    if facts["gpu_memory_bytes"]:
        lines.append(f"GPU memory: about {readable_bytes(facts['gpu_memory_bytes'])}")
    if facts["steps"]:
        lines.append(f"steps: {facts['steps']:,}")
    if facts["training_tokens"]:
        lines.append(
            "tokens: {training_tokens:,} training, {validation_tokens:,} validation; "
            "{steps_per_epoch:,} steps per epoch".format(**facts)
        )
    return lines
