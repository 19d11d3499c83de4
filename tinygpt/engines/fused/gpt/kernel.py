"""The kernel's entry point: one thread's share of a call, which is many training steps or the scoring of windows.

A step has up to three phases of tasks: each group's forward and backward pass; under clipping, each shard's norm; and
each shard's update, which without clipping takes that norm too. A task starts when all tasks of earlier phases have
finished.
"""

import math

import numpy as np
from numba.core import types

from tinygpt.engines.fused.gpt.dropout import subkey
from tinygpt.engines.fused.gpt.head import cross_entropy
from tinygpt.engines.fused.gpt.layout import AUDIT, DIFFERENTIATE, EVALUATE, MODEL, PREDICT, TRAIN, WORKER
from tinygpt.engines.fused.gpt.model import backward, forward
from tinygpt.engines.fused.gpt.optimizers import adam, clipping_factor, merge_tied_gradient, muon, sum_of_squares
from tinygpt.engines.fused.gpt.threads import begin_turn, end_turn, increment, wait_until
from tinygpt.engines.fused.primitives import Reference, compiled
from tinygpt.engines.fused.references import ReferenceType


@compiled
def _read_windows(model: Reference, worker: Reference, first: int, count: int) -> None:
    """Lay windows side by side in `inputs` and `targets`, and pad them with token 0."""
    context, windows, inputs, targets = model.context, model.call.windows, worker.inputs, worker.targets
    for window in range(count):
        start = (first + window) * (context + 1)
        for position in range(context):
            inputs[window * context + position] = np.int64(windows[start + position])
            targets[window * context + position] = np.int64(windows[start + position + 1])
    worker.used = count * context
    for t in range(worker.used, worker.logits.columns):
        inputs[t] = targets[t] = 0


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
def _run_group(model: Reference, worker: Reference, step: int, group: int) -> None:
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

    share, total = 1 / ((end - start) * model.context), 0.0
    for t in range(worker.used):
        total += worker.losses[0, t]
    backward(model, worker, normed, share)
    begin_turn(model, worker)
    call.losses[step] += total * share
    end_turn(model, worker)


def work(model: Reference, worker: Reference) -> int:
    """Claim and run tasks until none is left. A non-finite loss ends training before that step's update."""
    call, optimizer = model.call, model.optimizer
    updates = optimizer.shard_count if call.mode == TRAIN else 0
    first_update = call.groups + (updates if optimizer.clip else 0)
    tasks_per_step = first_update + updates
    clipping, clipped_step = 1.0, -1
    while True:
        worker.task = increment(call.claimed[0])
        step, index = worker.task // tasks_per_step, worker.task % tasks_per_step
        if step >= call.steps:
            return 0
        # A step's tasks are numbered phase by phase, so the count of finished ones says which phases are over.
        phase_start = 0 if index < call.groups else call.groups if index < first_update else first_update
        wait_until(model, call.finished[0], step * tasks_per_step + phase_start)

        if call.diverged:
            pass  # but count the task as finished, since other threads may wait for that
        elif index < call.groups:
            _run_group(model, worker, step, index)
        elif not math.isfinite(call.losses[step]):
            call.diverged = 1
        else:
            shard = optimizer.shards[index - phase_start]
            merge_tied_gradient(shard)
            if index < first_update or not optimizer.clip:
                call.squares[step * updates + index - phase_start] = sum_of_squares(shard.gradient)
            if index >= first_update:
                rate = call.rates[step] * shard.rate
                if optimizer.clip and clipped_step != step:
                    clipping, clipped_step = clipping_factor(optimizer, call, step), step
                if shard.muon_scale:
                    muon(optimizer, shard, worker.muon, clipping, rate)
                else:
                    adam(optimizer, shard, clipping, rate, optimizer.steps + step + 1)
        increment(call.finished[0])


# The C signature. engine.py declares the same to ctypes.
ENTRY_POINTS = {work: types.int64(ReferenceType(MODEL), ReferenceType(WORKER))}
