"""Random faults against real sweeps: `python -m benchmarks.soak [--faults 200] [--seed 0]`. PoolSpec MinIO.

Each round starts a sweep in a new store and disturbs it while it runs, then damages the store's files and submits
again. The result must have the bits of an undisturbed sweep, and no run that was finished and left unharmed may have
been trained again. The seed fixes the choices; where in a sweep a fault lands also depends on timing.
"""

import argparse
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil

from benchmarks.bench import minio, print_rows, seconds, workplace
from tests.rigs.processes import COMMAND, Background, background, is_alive, wait_for
from tests.rigs.proxy import FAULTS, Proxy, proxy_to
from tests.rigs.servers import prefect_server
from tests.rigs.stores import HARMS, bits, harm
from tinygpt.store.store import Store
from tinygpt.store.verification import verify

RUNS = 12
SWEEP = (COMMAND, "sweep", "--corpus", "builtin:prose", "--seeds", f"1-{RUNS}", "--steps", 5000)
SWEEP += ("--set", "checkpoint.save_seconds=0.1", "--set", "audit.windows=64", "--workers", 2)


class Round:
    def __init__(self, store: str, chance: random.Random, proxy: Proxy, server: str) -> None:
        self.store, self.chance, self.proxy = store, chance, proxy
        self.faults: list[str] = []
        self.command = (*SWEEP, "--store", store)
        self.environment = {"AWS_ENDPOINT_URL": proxy.url, "PREFECT_API_URL": server}

    def disturb(self) -> None:
        """Up to four faults that a sweep survives, and then one that may end it."""
        ending = self.chance.choice(["kill -9 of the sweep"] * 3 + ["Ctrl-C", "kill -9 of the server", "a rival sweep"])
        own_server = {"PREFECT_API_URL": ""} if "server" in ending else {}
        with background(*self.command, env=self.environment | own_server) as sweep:
            sweep.until(lambda: "Training" in sweep.err)
            for _ in range(self.chance.randint(0, 4)):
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
        if self.store.startswith("s3://") and self.chance.random() < 0.7:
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

    def damage(self) -> set[str]:
        """Returns the keys."""
        keys = [key for key in Store(self.store).files.list_under([""]) if not key.endswith(("partial", "html"))]
        keys = sorted(key for key in keys if not key.startswith("running/") and "/rival-" not in key)
        chosen = self.chance.sample(keys, self.chance.randint(1, 4))
        for key in chosen:
            harm(self.store, key, how := self.chance.choice(HARMS))
            self.faults.append(f"a file: {how}")
        return set(chosen)

    def play(self, undisturbed: object) -> None:
        self.disturb()
        finished = self._records()
        harmed = {key.split("/")[1] for key in self.damage() if key.startswith("runs/") and "/resume-" not in key}
        seconds(*self.command, env=self.environment)
        now = self._records()
        assert bits(self.store) == undisturbed, "the bits differ"
        assert all(now[key] == it for key, it in finished.items() if key.split("/")[1] not in harmed), "trained twice"
        assert not (faults := verify(Store(self.store), repair=False).faults), faults

    def _records(self) -> dict[str, bytes | None]:
        files = Store(self.store).files
        keys = [key for key in files.list_under(["runs"]) if key.endswith("/run.json")]
        return dict(zip(keys, files.read_many(keys), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    faults, rounds, wrong = Counter[str](), 0, 0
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
            except (AssertionError, SystemExit) as failure:
                wrong += 1
                print(f"round {rounds} went wrong after {this.faults}: {failure}", flush=True)
            faults.update(this.faults)
    rows = {fault: str(count) for fault, count in sorted(faults.items())}
    print_rows(
        f"Soak, seed {options.seed}", rows | {"In all": f"{faults.total()} faults in {rounds} rounds, {wrong} wrong"}
    )
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
