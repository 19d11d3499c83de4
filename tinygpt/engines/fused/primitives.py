"""Decorators that declare the kernels' functions, and their primitive operations in LLVM, to Numba."""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import types
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global, signature

from tinygpt.engines.fused.records import ALIGNMENT

# Numba's decorators and types carry no annotations, so the kernel's values are named here for the reader alone.
Vectors = Any  # a few rows of 64 bytes in registers: see vectors.py
Reference = Any  # a place in the shared memory, with its layout: see references.py
Pointer = Any  # the caller's array

Lowering = tuple[Any, Callable[..., Any]] | None
"""How an operation compiles: its result's Numba type, and a function that emits its LLVM instructions."""

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def target_has(feature: str) -> bool:
    """Whether the CPU being compiled for has a feature. This may choose instructions and blocking, but no value."""
    return f"+{feature}" in os.environ.get("NUMBA_CPU_FEATURES", "").split(",")


def inlined(function: Function) -> Function:
    """Compile a function into each of its callers."""
    return cast(Function, cast(Any, numba.njit)(forceinline=True, **OPTIONS)(function))


def compiled(function: Function) -> Function:
    """Compile a function that its callers may share."""
    dispatcher = cast(Any, numba.njit)(**OPTIONS)(function)
    # Numba would compile it anew for each constant that a caller passes.
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda kinds, named: template(tuple(map(cast(Any, types.unliteral), kinds)), named)
    return cast(Function, dispatcher)


def define(key: Any, definition: Callable[..., Lowering], *patterns: tuple[Any, ...]) -> None:
    """Teach Numba the function or operator `key`, for arguments whose classes match one of the patterns.

    `definition` takes the arguments' types. It returns the result's type and a function that emits the instructions
    given an IR builder and the arguments' values, or None if it does not apply.
    """

    def generic(_template: Any, arguments: Any, _keywords: Any) -> Any:
        found = definition(*arguments)
        return found and cast(Any, signature)(found[0], *arguments)

    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        found = definition(*call.args)
        assert found is not None
        # Otherwise spilled rows straddle cache lines, or not, as the caller's stack happens to lie.
        builder.function.attributes.alignstack = ALIGNMENT
        result = found[1](builder, *values)
        return context.get_dummy_value() if found[0] is types.none else result

    template = type("Template", (AbstractTemplate,), {"key": key, "generic": generic, "prefer_literal": True})
    cast(Any, infer_global)(key, cast(Any, types.Function)(template))
    for pattern in patterns:
        cast(Any, lower_builtin)(key, *pattern)(lower)


def primitive(definition: Callable[..., Lowering]) -> Callable[..., Any]:
    """Make a definition, as `define` takes it, callable from compiled functions."""
    define(definition, definition, (cast(Any, types.VarArg)(types.Any),))
    return definition
