"""Compile the kernel to one object file, on standard output. loading.py runs this in a process of its own."""

import os
import sys
from typing import Any, cast

import llvmlite.binding as llvm
import numba

from tinygpt.engines.fused.kernel import ENTRY_POINTS
from tinygpt.engines.fused.loading import SYMBOL_PREFIX, Target


def linked_module() -> Any:
    """All entry points in one LLVM module, in which nothing else is visible from outside."""
    module = llvm.parse_assembly("")
    for function, signature in ENTRY_POINTS.items():
        entry = cast(Any, numba.cfunc)(signature, _nrt=False, error_model="numpy")(function)
        part = llvm.parse_assembly(entry.inspect_llvm())
        part.get_function(entry.native_name).name = SYMBOL_PREFIX + function.__name__
        module.triple, module.data_layout = part.triple, part.data_layout
        module.link_in(part)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and not symbol.name.startswith(SYMBOL_PREFIX):
            symbol.linkage = "internal"
    # Functions that are not declared `inlined` stay whole: smaller code, and a profile that names the layers.
    for function in module.functions:
        if function.name.startswith("_ZN7tinygpt7engines5fused") and b"alwaysinline" not in b" ".join(
            function.attributes
        ):
            function.add_function_attribute("noinline")
    return module


def optimized(module: Any, machine: Any) -> Any:
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    # The kernel is vectorized and blocked as written.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    outside = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    assert not outside, f"the kernel must stand alone, but calls {outside}"
    return module


def main() -> None:
    # Keep stray output, from any library, out of the object file.
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.modules["scipy.linalg"] = cast(Any, None)  # or Numba loads its BLAS, which the kernel has no use for
    machine = Target.chosen().machine()
    with output:
        output.write(machine.emit_object(optimized(linked_module(), machine)))


if __name__ == "__main__":
    main()
