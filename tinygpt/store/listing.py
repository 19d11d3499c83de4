"""Listing the files of many runs in few requests."""

from collections.abc import Collection

from tinygpt.store.files import Entry
from tinygpt.store.plans import read_plans
from tinygpt.store.store import Store

_FEW_RUNS = 100
"""Up to this many are listed one by one, without a look at how large the store is."""
_MANY_RUNS = 1500
"""Beyond this many runs, one listing of the whole store is quicker."""
_RUNS_PER_REQUEST = 4
"""A request of its own for one run costs about as much as this many runs in a listing of all."""


def list_runs(store: Store, run_ids: Collection[str]) -> dict[str, Entry]:
    """The files of these runs, and perhaps of others."""
    is_many = len(run_ids) > _MANY_RUNS
    if _FEW_RUNS < len(run_ids) <= _MANY_RUNS:
        planned = sum(len(each.seeds) for plan in read_plans(store) for each in plan.configurations)
        is_many = planned <= _RUNS_PER_REQUEST * len(run_ids)
    return store.files.list_under(["runs"] if is_many else [f"runs/{name}" for name in run_ids])
