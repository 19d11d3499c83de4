"""Any sequence of submissions, kills, races, prunings, damage and repairs leaves tables that are right.

Where it cannot, because a process was killed or a file damaged, `verify` says so and readers are still right.
"""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tinygpt
from tests.rigs.crashes import killed_at, raced_at
from tests.rigs.invariants import plans, records, violations
from tests.rigs.stores import HARMS, harm, sweep_here
from tinygpt.store.plans import read_plans
from tinygpt.store.store import Store
from tinygpt.store.upkeep.pruning import prune
from tinygpt.store.upkeep.verification import verify
from tinygpt.system.errors import DamageError, InputError

GRID = {"grid.optimizer.learning_rate": [0.003, 0.001]}
SWEEPS = {
    "pilot": {"seeds": "0-1"},
    "full": {"seeds": "0-2", **GRID},
    "rounds": {"seeds": "0-1", "until_decided": True, "max_seeds": 4, "margin": 0, "grid.training.batch_size": [8, 9]},
    "wider": {"seeds": "1-3"},
}
NAMES = st.sampled_from(sorted(SWEEPS))


class StoreMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.store = str(self.folder / "store")
        self.was_killed = self.is_damaged = False

    def teardown(self):
        shutil.rmtree(self.folder)

    def sweep_ids(self, name):
        return [plan.sweep_id for plan in read_plans(Store(self.store)) if plan.sweep == name and not plan.pruned]

    def prune_if_allowed(self, name):
        """It refuses a running sweep, and a store with a lost plan."""
        with suppress(InputError, *([DamageError] if self.is_damaged else [])):
            prune(Store(self.store), self.sweep_ids(name))
            return True
        return False

    @initialize(name=NAMES)
    def first_sweep(self, name):
        self.submit(name)

    @rule(name=NAMES, more=st.sampled_from([None, "0-4"]))
    def submit(self, name, more=None):
        """With `more`, it is widened."""
        widened = {"seeds": more} if more and name != "rounds" else {}
        summary = sweep_here(self.store, name=name, **SWEEPS[name] | widened)
        self.was_killed = False
        assert summary.trained + summary.reused == summary.planned
        assert tinygpt.results(self.store).compare(summary.sweep_id)["completed"].sum() == summary.planned

    @rule(name=NAMES, after=st.integers(0, 5))
    def interrupt(self, name, after):
        with suppress(KeyboardInterrupt):
            sweep_here(self.store, name=name, stop_after=after, **SWEEPS[name])
        self.was_killed = False

    @rule(name=NAMES, write=st.integers(0, 60))
    def kill_a_sweep(self, name, write):
        with killed_at(write) as deaths:
            sweep_here(self.store, name=name, **SWEEPS[name])
        self.was_killed = bool(deaths)

    @rule(name=NAMES)
    def prune(self, name):
        if self.prune_if_allowed(name):
            self.was_killed = False
            assert not self.sweep_ids(name)

    @rule(name=NAMES, write=st.integers(0, 25))
    def kill_a_pruning(self, name, write):
        with killed_at(write) as deaths:
            self.prune_if_allowed(name)
        self.was_killed |= bool(deaths)

    @rule(name=NAMES, pruned=NAMES, write=st.integers(0, 50))
    def prune_during_a_sweep(self, name, pruned, write):
        with raced_at(write, lambda: self.prune_if_allowed(pruned)):
            self.submit(name)

    @rule(
        part=st.sampled_from(["plan", "outcomes", "tables/", "run.json", "curve-"]),
        how=st.sampled_from(HARMS),
        pick=st.integers(0, 99),
    )
    def damage(self, part, how, pick):
        keys = [key for key in Store(self.store).files.list_under(["runs", "sweeps", "tables"]) if part in key]
        if keys:
            key = harm(self.store, sorted(keys)[pick % len(keys)], how)
            was_needed = not (self.was_killed or self.is_damaged or (how == "delete" and "plan-copy" in key))
            self.is_damaged = True
            assert not was_needed or key in {fault.file for fault in verify(Store(self.store), repair=False).faults}

    @precondition(lambda self: self.was_killed or self.is_damaged)
    @rule()
    def repair(self):
        verify(Store(self.store), repair=True)
        self.was_killed = self.is_damaged = False

    @precondition(lambda self: not self.is_damaged)
    @rule()
    def compare(self):
        """Also straight after a kill, when the tables are behind."""
        stored, results = records(self.store), tinygpt.results(self.store)
        for plan in plans(self.store):
            if not plan["pruned"]:
                expected = [
                    sum(
                        it["config_id"] == each["config_id"] and it["settings"]["seed"] in each["seeds"]
                        for it in stored.values()
                    )
                    for each in plan["configurations"]
                ]
                assert results.compare(plan["sweep_id"])["completed"].to_list() == expected

    @invariant()
    def the_tables_are_right_or_verify_says_otherwise(self):
        faults = verify(Store(self.store), repair=False).faults
        if not self.was_killed and not self.is_damaged:
            assert violations(self.store) == [] and faults == []
        elif not faults:
            assert violations(self.store) == []


@pytest.mark.parametrize("examples", [6, pytest.param(15, marks=pytest.mark.slow)])
def test_the_store_under_any_sequence_of_events(examples):
    limits = settings(max_examples=examples, stateful_step_count=14, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(StoreMachine, settings=limits)
