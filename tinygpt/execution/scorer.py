"""Scoring stored runs on a text, in several processes.

Each process reads run ids from its input, and writes a score or an error to its output, as one line of JSON.
"""

import json
import os
import select
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from tinygpt.data.corpora import Corpus
from tinygpt.execution.trainer_handle import ONE_THREAD
from tinygpt.system.child_process import ChildProcess
from tinygpt.system.errors import InputError, TinyGPTError
from tinygpt.training.scoring import Score, score_checkpoint
from tinygpt.training.sources import fetch


@dataclass(frozen=True)
class Scoring:
    """What the runs of one evaluation have in common."""

    store: str
    text: Corpus
    trust_code: bool

    def score(self, run_id: str, threads: int = 1) -> Score:
        try:
            return score_checkpoint(fetch(run_id, self.store, trust_code=self.trust_code), self.text, threads)
        except InputError as error:
            raise InputError(f"run {run_id}: {error}") from None

    def to_json(self) -> str:
        text = self.text
        return json.dumps([self.store, self.trust_code, text.name, str(text.path), text.sha256, text.size])

    @classmethod
    def from_json(cls, content: str) -> "Scoring":
        store, trust_code, name, path, sha256, size = json.loads(content)
        return cls(store, Corpus(name, Path(path), sha256, size), trust_code)


def score_runs(scoring: Scoring, run_ids: Sequence[str], workers: int) -> Generator[tuple[str, Score], None, None]:
    """Yield each run's score as it is ready. With one worker or one run, this process does the work."""
    if min(workers, len(run_ids)) <= 1:
        yield from ((run_id, scoring.score(run_id, workers)) for run_id in run_ids)
        return
    waiting, busy = deque(run_ids), dict[IO[bytes], tuple[ChildProcess, str]]()

    def give_next_run(process: ChildProcess) -> None:
        assert process.stdin and process.stdout
        if waiting:
            busy[process.stdout] = process, (run_id := waiting.popleft())
            with suppress(BrokenPipeError):  # A dead process is noticed by the end of its output.
                os.write(process.stdin.fileno(), f"{run_id}\n".encode())

    with ExitStack() as cleanup:
        for _ in range(min(workers, len(run_ids))):
            command, pipe = [__name__, scoring.to_json()], subprocess.PIPE
            process = cleanup.enter_context(ChildProcess(command, ONE_THREAD, stdin=pipe, stdout=pipe))
            cleanup.callback(process.end)
            give_next_run(process)
        while busy:
            for output in select.select(list(busy), [], [])[0]:
                process, run_id = busy.pop(output)
                score = _answer(output.readline(), run_id)
                give_next_run(process)
                yield run_id, score


def _answer(line: bytes, run_id: str) -> Score:
    match json.loads(line or "null"):
        case {"score": score}:
            return Score(**score)
        case {"error": message, "is_input": is_input}:
            raise (InputError if is_input else TinyGPTError)(message)
    raise TinyGPTError(f"the process that scored run {run_id} died. If memory ran out, use fewer --workers.")


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a model's own code prints must not be taken for an answer.
    scoring = Scoring.from_json(sys.argv[1])
    for line in sys.stdin:
        try:
            print(json.dumps({"score": asdict(scoring.score(line.strip()))}), file=answers)
        except TinyGPTError as error:
            print(json.dumps({"error": str(error), "is_input": isinstance(error, InputError)}), file=answers)


if __name__ == "__main__":
    main()
