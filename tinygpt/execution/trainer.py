"""A trainer: a long-lived process that trains one run after another, and uploads each while it trains the next.

It reads requests from its input. For each it writes events, then that it is `trained`, then a result, each as a line
of JSON. It exits after a minute without work, or when its input closes. A run in progress then first saves its state.
"""

import json
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tinygpt.engines.registry import engine_spec
from tinygpt.execution.jobs import Job
from tinygpt.execution.messages import RunRequest, RunResult
from tinygpt.outcomes import Event
from tinygpt.settings.run import Settings
from tinygpt.store.store import MARKER, Store
from tinygpt.system.paths import scratch_folder

_IDLE_SECONDS = 60
_REPORTED_EVENTS = ("start", "progress", "warning")


def handle_request(request: RunRequest, scratch: Path, on_event: Callable[[Event], None]) -> RunResult:
    """A trainer's work on one request, all in the calling thread."""
    upload = Job(request, scratch, on_event).train()
    return upload()


class _Trainer:
    def __init__(self) -> None:
        self._answers, self._answering = os.fdopen(os.dup(1), "w", buffering=1), threading.Lock()
        os.dup2(2, 1)  # Whatever a library prints must not be taken for an answer.
        self._requests = queue.SimpleQueue[RunRequest | None]()
        self._threads, self._is_stopped = 1, False
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[None] = self._uploader.submit(lambda: None)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        """In a thread, since a new number of threads, or the end of the input, may arrive during a run."""
        for message in map(json.loads, sys.stdin):
            self._threads = message.get("threads", self._threads)
            if "request" in message:
                self._requests.put(RunRequest(**message["request"]))
        self._is_stopped = True
        self._requests.put(None)

    def serve(self, scratch: Path) -> None:
        while (request := self._next_request()) and not self._is_stopped:
            self._train(request, scratch)
        self._upload.result()

    def _next_request(self) -> RunRequest | None:
        while True:
            was_idle = self._upload.done()
            with suppress(queue.Empty):
                return self._requests.get(timeout=_IDLE_SECONDS)
            if was_idle:
                return None

    def _train(self, request: RunRequest, scratch: Path) -> None:
        def answer(message: dict[str, Any]) -> None:
            with self._answering:
                self._answers.write(json.dumps(message | {"run_id": request.run_id}) + "\n")

        def on_event(event: Event) -> None:
            if event["event"] in _REPORTED_EVENTS:
                answer(event)

        upload = Job(request, scratch, on_event, lambda: self._threads, lambda: self._is_stopped).train()
        self._upload.result()  # One at a time, so that a slow store cannot fill the memory with finished runs.
        answer({"trained": True})
        self._upload = self._uploader.submit(lambda: answer({"result": asdict(upload())}))


def _warm_up(store: str | None = None, *settings: str) -> None:
    if store:
        Store(store).read(MARKER)
    for text in settings:
        each = Settings.model_validate_json(text)
        engine_spec(each).warm_up(each)


def main() -> None:
    trainer = _Trainer()
    with suppress(Exception):  # The run that needs it will meet the error again, and report it.
        _warm_up(*sys.argv[1:])
    with scratch_folder() as scratch:
        trainer.serve(scratch)
    os._exit(0)  # Unloading PyTorch or LLVM takes longer than a short run.


if __name__ == "__main__":
    main()
