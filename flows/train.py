"""A sweep of one run."""

from typing import Any

from tinygpt.flows.sweep import carry_out
from tinygpt.prefect_server import form_fields as form
from tinygpt.prefect_server.flow_runs import served_flow
from tinygpt.sweeps.request import Request


@served_flow
def train(
    name: form.Name = "train",
    recipe: form.Recipe = None,
    seed: form.Seed = None,
    corpus: form.Corpus = None,
    context: form.Context = None,
    steps: form.Steps = None,
    overrides: form.Overrides = None,
    store: form.StoreLocation = None,
) -> dict[str, Any]:
    """Train one run into the store, unless it is there. An empty field inherits from the recipe."""
    flags = {"name": name, "recipe": recipe, "seeds": seed, "corpora": corpus, "contexts": context}
    return carry_out(Request([], flags | {"training.steps": steps}, overrides, store))
