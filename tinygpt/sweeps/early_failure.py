"""Stopping a sweep whose every run fails, instead of letting thousands fail in the same way."""

from collections.abc import Mapping, Set

from tinygpt.execution.messages import RunResult
from tinygpt.outcomes import RunStatus
from tinygpt.store.records import Plan
from tinygpt.system.errors import TinyGPTError

_FEWEST_FAILURES = 6
"""The sweep stops after this many, if each configuration that is still waiting is among them."""
_MOST_FAILURES = 50
"""It stops after this many in any case."""


def stop_if_all_fail(plan: Plan, results: Mapping[str, RunResult], waiting: Set[str]) -> None:
    """Raise if every result so far is a failure, and there are enough of them to expect no better."""
    if len(results) < _FEWEST_FAILURES or any(it.status != RunStatus.FAILED for it in results.values()) or not waiting:
        return
    run_ids = [set(each.run_ids()) for each in plan.configurations]
    is_untried = any(ids & waiting and ids.isdisjoint(results) for ids in run_ids)
    if not is_untried or len(results) >= _MOST_FAILURES:
        cause = list(results.values())[-1].detail
        raise TinyGPTError(f"the first {len(results)} runs all failed, so the sweep stopped: {cause}")
