"""Random faults against real sweeps: `python -m benchmarks.soak [--faults 1000] [--seed 0]`. Needs MinIO.

Each round starts a sweep in a new store, and disturbs it while it runs. Then it applies random operations to the store,
and submits the sweep again. The result must have the bits of an undisturbed sweep, its tables must match its records,
and no run that was finished and left unharmed may have been trained again. The seed fixes the choices; where in a sweep
a fault lands also depends on timing.
"""

import argparse
import logging
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil

import tinygpt
from benchmarks.bench import minio, print_rows, seconds, workplace
from tests.rigs.crashes import killed_at
from tests.rigs.invariants import violations
from tests.rigs.processes import COMMAND, Background, background, is_alive, wait_for
from tests.rigs.proxy import FAULTS, Proxy, proxy_to
from tests.rigs.servers import prefect_server
from tests.rigs.stores import HARMS, bits, harm, sweep_here
from tinygpt.store.plans import read_plans
from tinygpt.store.pruning import prune
from tinygpt.store.store import Store
from tinygpt.store.verification import verify
from tinygpt.system.errors import DamageError, TinyGPTError

RUNS = 12
SWEEP = (COMMAND, "sweep", "--corpus", "builtin:prose", "--seeds", f"1-{RUNS}", "--steps", 3000)
SWEEP += ("--set", "checkpoint.save_seconds=0.1", "--set", "audit.windows=64", "--workers", 2)
SMALL = {
    "pilot": {},
    "grid": {"grid.optimizer.learning_rate": [0.003, 0.001]},
    "rounds": {"until_decided": True, "max_seeds": 6, "margin": 0, "grid.training.batch_size": [8, 9]},
}
OPERATIONS = 30


class Round:
    def __init__(self, store: str, chance: random.Random, proxy: Proxy, server: str) -> None:
        self.store, self.chance, self.proxy = store, chance, proxy
        self.faults: list[str] = []
        self.operations: list[str] = []
        self.harmed: set[str] = set()
        self.command = (*SWEEP, "--store", store)
        self.environment = {"AWS_ENDPOINT_URL": proxy.url, "PREFECT_API_URL": server}
        self.environment["PREFECT_CLIENT_MAX_RETRIES"] = "1"

    def disturb(self) -> None:
        """Up to eight faults that a sweep survives, and then one that may end it."""
        ending = self.chance.choice(["kill -9 of the sweep"] * 3 + ["Ctrl-C", "kill -9 of the server", "a rival sweep"])
        own_server = {"PREFECT_API_URL": ""} if "server" in ending else {}
        with background(*self.command, env=self.environment | own_server) as sweep:
            sweep.until(lambda: "Training" in sweep.err)
            for _ in range(self.chance.randint(2, 8)):
                time.sleep(self.chance.uniform(0, 0.5))
                self._passing_fault(sweep)
            time.sleep(self.chance.uniform(0, 1.5))
            children = sweep.descendants()
            if sweep.poll() is None:
                self._end(sweep, ending)
            sweep.wait(300)
            assert "Traceback" not in sweep.err, sweep.err
            wait_for(lambda: not any(map(is_alive, children)), seconds=10)

    def _passing_fault(self, sweep: Background) -> None:
        if self.chance.random() < 0.2:
            self.prune()
            self.faults.append("`prune` beside a running sweep")
        elif self.store.startswith("s3://") and self.chance.random() < 0.7:
            self.proxy.hits, self.proxy.fault = 0, (fault := self.chance.choice(FAULTS))
            time.sleep(self.chance.uniform(0.3, 1))
            self.proxy.fault = None
            self.faults += [f"S3: {fault}"] if self.proxy.hits else []
        elif trainers := sweep.trainers():
            with suppress(psutil.NoSuchProcess):
                self.chance.choice(trainers).kill()
                self.faults.append("kill -9 of a trainer")

    def _end(self, sweep: Background, how: str) -> None:
        self.faults.append(how)
        if how == "a rival sweep":
            seconds(*self.command, "--name", "rival", env=self.environment)
        elif how == "kill -9 of the server":
            for server in sweep.descendants("uvicorn"):
                server.kill()
        else:
            sweep.send_signal(signal.SIGINT if how == "Ctrl-C" else signal.SIGKILL)

    def submit(self) -> None:
        """A small sweep beside the main one, which may widen an earlier one or train in rounds."""
        name = self.chance.choice(sorted(SMALL))
        sweep_here(self.store, f"0-{self.chance.randint(1, 3)}", name, **SMALL[name])

    def prune(self) -> None:
        """One of the small sweeps. A store with a lost plan is rightly refused."""
        name, store = self.chance.choice(sorted(SMALL)), Store(self.store)
        with suppress(DamageError):
            prune(store, [plan.sweep_id for plan in read_plans(store) if plan.sweep == name and not plan.pruned])

    def kill_at_a_write(self) -> None:
        what = self.chance.choice([self.submit, self.submit, self.prune])
        with killed_at(self.chance.randint(0, 35 if what == self.submit else 8)) as deaths:
            what()
        self.faults += [f"a kill at a write of `{what.__name__}`"] if deaths else []

    def damage(self) -> None:
        keys = [key for key in Store(self.store).files.list_under([""]) if not key.endswith(("partial", "html"))]
        key = self.chance.choice(
            sorted(key for key in keys if not key.startswith(("running/", "damaged/", "sweeps/.")))
        )
        harm(self.store, key, how := self.chance.choice(HARMS))
        self.faults.append(f"a file: {how}")
        if key.startswith("runs/") and "/resume-" not in key:
            self.harmed.add(key.split("/")[1])

    def repair(self) -> None:
        verify(Store(self.store), repair=True)
        faults = verify(Store(self.store), repair=False).faults
        assert all(fault.file.startswith("corpora/") for fault in faults), faults  # Only a submission restores those.
        assert not (wrong := violations(self.store)), wrong

    def compare(self) -> None:
        for plan in read_plans(Store(self.store)):
            if not plan.pruned:
                assert tinygpt.results(self.store).compare(plan.sweep_id)["planned"].sum() == len(plan.run_ids())

    def play(self, undisturbed: dict[str, object]) -> None:
        self.submit()
        self.disturb()
        finished = {key: it for key, it in self._records().items() if key.split("/")[1] in undisturbed}
        weights = {
            self.kill_at_a_write: 6,
            self.damage: 6,
            self.submit: 2,
            self.prune: 1,
            self.repair: 2,
            self.compare: 2,
        }
        for operation in self.chance.choices(list(weights), list(weights.values()), k=OPERATIONS):
            self.operations.append(operation.__name__)
            operation()
        seconds(*self.command, env=self.environment)
        verify(Store(self.store), repair=True)  # For the other sweeps' files, which that submission does not touch.
        now = self._records()
        assert bits(self.store).items() >= undisturbed.items(), "the bits differ"
        assert all(now[key] == it for key, it in finished.items() if key.split("/")[1] not in self.harmed), (
            "trained twice"
        )
        assert not (wrong := violations(self.store)), wrong
        assert not (faults := verify(Store(self.store), repair=False).faults), faults

    def _records(self) -> dict[str, bytes | None]:
        files = Store(self.store).files
        keys = [key for key in files.list_under(["runs"]) if key.endswith("/run.json")]
        return dict(zip(keys, files.read_many(keys), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    faults, operations, rounds, wrong = Counter[str](), Counter[str](), 0, 0
    logging.getLogger("tinygpt").setLevel(logging.ERROR)
    with (
        workplace() as folder,
        minio(folder) as bucket,
        prefect_server(folder) as server,
        proxy_to(os.environ["AWS_ENDPOINT_URL"]) as proxy,
    ):
        seconds(*SWEEP, "--store", folder / "undisturbed", env={"PREFECT_API_URL": server})
        undisturbed = bits(folder / "undisturbed")
        while faults.total() < options.faults:
            rounds += 1
            chance = random.Random(f"{options.seed}/{rounds}")
            this = Round(f"{chance.choice([bucket, bucket, folder])}/round-{rounds}", chance, proxy, server)
            try:
                this.play(undisturbed)
            except (AssertionError, SystemExit, TinyGPTError) as failure:
                wrong += 1
                print(f"round {rounds} went wrong after {this.faults} and {this.operations}: {failure}", flush=True)
            faults.update(this.faults)
            operations.update(this.operations)
            print(f"round {rounds}: {faults.total()} faults so far", file=sys.stderr)
    rows = {fault: str(count) for fault, count in sorted(faults.items())}
    rows["Operations"] = ", ".join(f"{count} {name}" for name, count in operations.most_common())
    print_rows(
        f"Soak, seed {options.seed}", rows | {"In all": f"{faults.total()} faults in {rounds} rounds, {wrong} wrong"}
    )
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
