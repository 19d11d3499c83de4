"""Compiling a kernel to an object file. It changes Numba for good, so loading.py calls it in a child process."""

import sys
from importlib import import_module
from typing import Any, cast

import llvmlite.binding as llvm
import numba
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen

from tinygpt.engines.fused.loading import SYMBOL_PREFIX, Target


def _stop_numba_at_llvm() -> None:
    """Keep each function as a module of its own, in LLVM's language.

    Numba would link a function with all that it calls and generate machine code for them, and again for each of its
    callers. None of that code is used here, and making it takes several times longer than the rest.
    """
    library: Any = JITCodeLibrary
    library.finalize = lambda self: setattr(self, "_finalized", True)
    library._optimize_functions = lambda self, module: None
    cast(Any, JITCPUCodegen).set_env = lambda self, name, environment: None  # it would write into the machine code


def linked_module(kernel: str) -> Any:
    """A kernel's entry points and all that they call in one LLVM module, in which nothing else is visible."""
    _stop_numba_at_llvm()
    module, libraries, symbols = llvm.parse_assembly(""), [], {}
    for function, signature in import_module(f"tinygpt.engines.fused.{kernel}.kernel").ENTRY_POINTS.items():
        entry = cast(Any, numba.cfunc)(signature, _nrt=False, error_model="numpy")(function)
        libraries.append(entry._library)
        symbols[entry.native_name] = SYMBOL_PREFIX + function.__name__
    for library in libraries:  # which grows by each one's callees
        libraries += [callee for callee in dict.fromkeys(library._linking_libraries) if callee not in libraries]
        part = llvm.parse_assembly(library.get_llvm_str())
        module.triple, module.data_layout = part.triple, part.data_layout
        module.link_in(part)
    for name, symbol in symbols.items():
        module.get_function(name).name = symbol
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


def object_file(kernel: str) -> bytes:
    sys.modules["scipy.linalg"] = cast(Any, None)  # or Numba loads its BLAS, which the kernel has no use for
    machine = Target.chosen().machine()
    try:
        return bytes(machine.emit_object(optimized(linked_module(kernel), machine)))
    except Exception as error:  # Numba's own errors do not survive pickling.
        raise RuntimeError(f"{type(error).__name__}: {error}") from None
