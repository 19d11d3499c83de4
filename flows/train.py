"""A sweep of one run."""

from typing import Any

from tinygpt.flows import parameters as p
from tinygpt.flows.serving import served_flow
from tinygpt.flows.sweep import carry_out
from tinygpt.sweeps.request import Request


@served_flow
def train(
    name: p.Name = "train",
    recipe: p.Recipe = None,
    seed: p.Seed = None,
    corpus: p.Corpus = None,
    context: p.Context = None,
    steps: p.Steps = None,
    overrides: p.Overrides = None,
    store: p.StoreLocation = None,
) -> dict[str, Any]:
    """Train one run into the store, unless it is there. An empty field inherits from the recipe."""
    flags = {"name": name, "recipe": recipe, "seeds": seed, "corpora": corpus, "contexts": context}
    return carry_out(Request([], flags | {"training.steps": steps}, overrides, store))
