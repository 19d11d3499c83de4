"""One thread's share of a call, which is many training steps or the scoring of windows.

A step is phases of tasks. First come the kernel's own, such as each group's forward and backward pass. Under clipping,
each shard's norm follows. Last is each shard's update, which without clipping takes that norm too. A task starts when
all tasks of earlier phases have finished.
"""

import math
from collections.abc import Callable

from tinygpt.engines.fused.float32.layout import TRAIN
from tinygpt.engines.fused.float32.optimizers import adam, clipping_factor, merge_tied_gradient, muon, sum_of_squares
from tinygpt.engines.fused.float32.threads import increment, wait_until
from tinygpt.engines.fused.primitives import Reference, compiled


def task_runner(run_task: Callable[[Reference, Reference, int, int, int], None]) -> Callable[..., int]:
    """The loop that claims and runs tasks until none is left. A non-finite loss ends it before that step's update.

    `run_task` takes the model, the worker, the step, the phase, and the task's number within that phase.
    """

    @compiled
    def run_tasks(model: Reference, worker: Reference) -> int:
        call, optimizer = model.call, model.optimizer
        updates = optimizer.shard_count if call.mode == TRAIN else 0
        first_update = call.tasks + (updates if optimizer.clip else 0)
        tasks_per_step = first_update + updates
        clipping, clipped_step = 1.0, -1
        while True:
            worker.task = increment(call.claimed[0])
            step, index = worker.task // tasks_per_step, worker.task % tasks_per_step
            if step >= call.steps:
                return 0
            # A step's tasks are numbered phase by phase, so the count of finished ones says which phases are over.
            phase_start = (
                call.phase_starts[index] if index < call.tasks else call.tasks if index < first_update else first_update
            )
            wait_until(model, call.finished[0], step * tasks_per_step + phase_start)

            if call.diverged:
                pass  # but count the task as finished, since other threads may wait for that
            elif index < call.tasks:
                run_task(model, worker, step, call.phases[index], index - phase_start)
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

    return run_tasks
