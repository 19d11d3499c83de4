"""The interpreter: a task runs the instructions of one phase, once or for one group of windows."""

import numpy as np
from numba.core import types

from tinygpt.engines.fused.float32.dropout import subkey
from tinygpt.engines.fused.float32.steps import task_runner
from tinygpt.engines.fused.float32.threads import begin_turn, end_turn
from tinygpt.engines.fused.primitives import Reference, compiled, inlined
from tinygpt.engines.fused.program import layers, rows
from tinygpt.engines.fused.program.layout import MODEL, WORKER, Op
from tinygpt.engines.fused.references import ReferenceType

_ROUTINES = rows.ROUTINES | layers.ROUTINES


def _switch(ops: list[Op]) -> rows.Routine:
    """The routine that runs any of these operations, by halving them."""
    if len(ops) == 1:
        return _ROUTINES[ops[0]]
    lower, upper, middle = _switch(ops[: len(ops) // 2]), _switch(ops[len(ops) // 2 :]), int(ops[len(ops) // 2])

    @inlined
    def run(model: Reference, worker: Reference, it: Reference) -> None:
        if it.op < middle:
            lower(model, worker, it)
        else:
            upper(model, worker, it)

    return run


_run = _switch(list(Op))


@compiled
def _read_windows(model: Reference, worker: Reference, share: float, scored_share: float) -> None:
    """Fill `Graph.inputs`. Padding has token 0, and no share."""
    context, windows, inputs = model.context, model.call.windows, worker.inputs
    for t in range(inputs.columns):
        inputs[0, t] = inputs[1, t] = inputs[2, t] = inputs[3, t] = np.float32(0)
    for window in range(worker.windows):
        start = (worker.first_window + window) * 2 * context
        for position in range(context):
            t, target = window * model.pitch + position, windows[start + context + position]
            inputs[0, t] = np.float32(windows[start + position])
            inputs[1, t] = np.float32(target)
            inputs[2, t] = np.float32(share)
            inputs[3, t] = np.float32(scored_share if target >= 0 else 0.0)


@compiled
def _run_phase(model: Reference, worker: Reference, step: int, index: int, group: int) -> None:
    phase, start, end = model.phases[index], model.call.batch_starts[step], model.call.batch_starts[step + 1]
    worker.step, worker.group, worker.turn = step, group, 0
    if phase.is_per_group:
        worker.first_window = start + group * model.group_windows
        worker.windows = min(model.group_windows, end - worker.first_window)
        if worker.windows <= 0:  # the last of sequential batches can be short
            return
        worker.dropout_key = subkey(subkey(model.dropout_seed, model.dropout_steps + step), group)
        _read_windows(model, worker, 1 / ((end - start) * model.context), 1 / model.call.scored[step])
    for number in range(phase.first, phase.end):
        it = worker.instructions[number]
        if it.takes_turn:
            begin_turn(model, worker)
        _run(model, worker, it)
        if it.takes_turn:
            end_turn(model, worker)


_run_tasks = task_runner(_run_phase)


def work(model: Reference, worker: Reference) -> int:
    return _run_tasks(model, worker)


ENTRY_POINTS = {work: types.int64(ReferenceType(MODEL), ReferenceType(WORKER))}
