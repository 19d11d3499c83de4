"""How threads share a call without changing its result.

A call is a numbered list of tasks, which threads claim in order. Groups of windows run side by side, but add to each
part of the gradient in turns, in the order of the groups. So every sum is the one that a single thread would make.
"""

from typing import Any

from llvmlite import ir
from numba.core import types

from tinygpt.engines.fused.primitives import Lowering, Reference, compiled, inlined, primitive, target_has
from tinygpt.engines.fused.references import OFFSET
from tinygpt.engines.fused.vectors import INDEX, call

# A waiting thread spins for some microseconds, then offers its core to others for about a millisecond, then sleeps.
_SPINS, _YIELDS, _SLEEP_MICROSECONDS = 200, 2000, 100


def _value(builder: Any, counter: Any) -> Any:
    return builder.bitcast(counter, OFFSET.as_pointer())


@primitive
def increment(_counter: Any) -> Lowering:
    """Atomically add one, and give the value from before."""
    return types.int64, lambda b, counter: b.atomic_rmw("add", _value(b, counter), OFFSET(1), "acq_rel")


@primitive
def _observe(_counter: Any) -> Lowering:
    """The counter's value. All that its writer did before writing it is visible afterwards."""
    return types.int64, lambda b, counter: b.load_atomic(_value(b, counter), "acquire", 8, typ=OFFSET)


@primitive
def _publish(_counter: Any, _number: Any) -> Lowering:
    return types.none, lambda b, counter, number: b.atomic_rmw("xchg", _value(b, counter), number, "release")


@primitive
def _pause() -> Lowering:
    return types.none, lambda b: target_has("sse2") and call(b, "llvm.x86.sse2.pause", ir.VoidType())


@primitive
def _call_c(_address: Any, _argument: Any) -> Lowering:
    """Call the C function `int f(int)` at an address."""
    kind = ir.FunctionType(INDEX, [INDEX]).as_pointer()
    return types.none, lambda b, address, argument: b.call(b.inttoptr(address, kind), [b.trunc(argument, INDEX)])


@compiled
def wait_until(model: Reference, counter: Reference, value: int) -> None:
    tries = 0
    while _observe(counter) < value:
        tries += 1
        if tries < _SPINS:
            _pause()
        elif tries < _SPINS + _YIELDS:
            _call_c(model.call.yield_core, 0)
        else:
            _call_c(model.call.sleep, _SLEEP_MICROSECONDS)


@inlined
def begin_turn(model: Reference, worker: Reference) -> None:
    """Wait until the group before this one has added to the part of the gradient that comes next."""
    if model.call.threads > 1 and worker.group > 0:
        wait_until(model, model.call.turns[worker.turn], worker.task)


@inlined
def end_turn(model: Reference, worker: Reference) -> None:
    if model.call.threads > 1:
        _publish(model.call.turns[worker.turn], worker.task + 1)
        worker.turn += 1
