"""The GPT kernel's entry point, and its work on one group of windows."""

import numpy as np
from numba.core import types

from tinygpt.engines.fused.float32.dropout import subkey
from tinygpt.engines.fused.float32.layout import AUDIT, DIFFERENTIATE, EVALUATE, PREDICT, TRAIN
from tinygpt.engines.fused.float32.steps import task_runner
from tinygpt.engines.fused.float32.threads import begin_turn, end_turn
from tinygpt.engines.fused.gpt.head import cross_entropy
from tinygpt.engines.fused.gpt.layout import MODEL, WORKER
from tinygpt.engines.fused.gpt.model import backward, forward
from tinygpt.engines.fused.primitives import Reference, compiled
from tinygpt.engines.fused.references import ReferenceType


@compiled
def _read_windows(model: Reference, worker: Reference, first: int, count: int) -> None:
    """Lay windows side by side in `inputs` and `targets`. Padding, and a target that is not scored, are token 0."""
    context, windows, inputs, targets = model.context, model.call.windows, worker.inputs, worker.targets
    scored, worker.has_unscored = worker.scored, False
    for window in range(count):
        start = (first + window) * 2 * context
        for position in range(context):
            t, target = window * context + position, np.int64(windows[start + context + position])
            inputs[t], targets[t] = np.int64(windows[start + position]), max(0, target)
            scored[0, t] = np.float32(target >= 0)
            worker.has_unscored |= target < 0
    worker.used = count * context
    for t in range(worker.used, worker.logits.columns):
        inputs[t] = targets[t] = 0
        scored[0, t] = np.float32(0)


@compiled
def _write_results(model: Reference, worker: Reference, first: int, count: int) -> None:
    call, context, results = model.call, model.context, model.call.results
    for window in range(count):
        if call.mode == EVALUATE:
            for position in range(context):
                results[(first + window) * context + position] = worker.losses[0, window * context + position]
        elif call.mode == PREDICT:
            for position in range(call.positions):
                row, t = (first + window) * call.positions + position, window * context + call.first_position + position
                for token in range(worker.logits.rows):
                    results[row * worker.logits.rows + token] = worker.logits[token, t]


@compiled
def _run_group(model: Reference, worker: Reference, step: int, _phase: int, group: int) -> None:
    call = model.call
    start, end = call.batch_starts[step], call.batch_starts[step + 1]
    first = start + group * model.group_windows
    count = min(model.group_windows, end - first)
    if count <= 0:  # the last of sequential batches can be short
        return
    worker.group, worker.turn, worker.probe = group, 0, 0
    worker.training, worker.auditing = call.mode == TRAIN or call.mode == DIFFERENTIATE, call.mode == AUDIT
    worker.dropout_key = subkey(subkey(model.dropout_seed, model.dropout_steps + step), group)
    _read_windows(model, worker, first, count)

    normed = forward(model, worker)
    if worker.training or call.mode == EVALUATE:
        cross_entropy(model, worker, normed)
    if not worker.training:
        _write_results(model, worker, first, count)
        return

    share, total = 1 / call.scored[step], 0.0
    for t in range(worker.used):
        total += worker.losses[0, t]
    backward(model, worker, normed, share)
    begin_turn(model, worker)
    call.losses[step] += total * share
    end_turn(model, worker)


def work(model: Reference, worker: Reference) -> int:
    return _run_tasks(model, worker)


_run_tasks = task_runner(_run_group)

# The C signature. engine.py declares the same to ctypes.
ENTRY_POINTS = {work: types.int64(ReferenceType(MODEL), ReferenceType(WORKER))}
