"""Get a kernel's machine code, from the cache or from the compiler, and link it into this process.

A kernel is named by its folder: `leanexe`, `gpt` or `program`. Numba is imported only by the compiling process, so a
worker pays for neither its start nor its memory.
"""

import ctypes
import functools
import hashlib
import importlib.util
import os
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import llvmlite
import llvmlite.binding as llvm

from tinygpt.system.calls import CallProcess, ChildLost
from tinygpt.system.errors import CompileError, TinyGPTError
from tinygpt.system.paths import cache_folder, write_whole

SYMBOL_PREFIX = "tinygpt_"
CACHE_FORMAT = b"tinygpt-kernel-1\n"  # then the SHA-256 of the key and the code, then the code
LOCK_SECONDS = 120

_LINKING = threading.Lock()


class Target(NamedTuple):
    cpu: str
    features: str

    @classmethod
    def chosen(cls) -> Self:
        """This machine's CPU, or the one named by Numba's own variables."""
        cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
        features = os.environ.get("NUMBA_CPU_FEATURES", "" if cpu == "generic" else None)
        return cls(cpu, llvm.get_host_cpu_features().flatten() if features is None else features)

    def machine(self) -> Any:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        relocation = "static" if target.name.startswith("x86") else "default"
        return target.create_target_machine(self.cpu, self.features, opt=3, reloc=relocation, jit=True)


class Kernel:
    """A kernel's machine code, linked into this process."""

    def __init__(self, code: bytes, target: Target) -> None:
        self._linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
        self._linker.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._linker.finalize_object()

    def function(self, name: str, result: Any, *arguments: Any) -> Any:
        """An entry point of the kernel's `kernel.py`, given its ctypes signature. Calls to it release the GIL."""
        with _LINKING:
            return ctypes.CFUNCTYPE(result, *arguments)(self._linker.get_function_address(SYMBOL_PREFIX + name))


def load_kernel(kernel: str) -> Kernel:
    """This process's one copy of a kernel. Of two, the one that was dropped would free code that a thread runs."""
    with _LINKING:
        if isinstance(linked := _linked(kernel), CompileError):
            raise linked
        return linked


@functools.cache
def _linked(kernel: str) -> Kernel | CompileError:
    """A failure is remembered too, or each point of a sweep's grid would wait for it."""
    target = Target.chosen()
    try:
        return Kernel(machine_code(kernel, target), target)
    except CompileError as error:
        return error


def cache_key(kernel: str, target: Target) -> str:
    """A hash of all that the machine code depends on."""
    parts = [kernel, llvm.get_process_triple(), *target, llvmlite.__version__]
    folder = Path(__file__).parent
    sources = sorted([*folder.glob("*.py"), *folder.glob("float32/*.py"), *folder.glob(f"{kernel}/*.py")])
    # Numba's version is read from its file: importing Numba, or importlib.metadata, takes longer than all the rest.
    numba = importlib.util.find_spec("numba")
    assert numba is not None and numba.origin is not None
    contents = [path.read_bytes() for path in (*sources, Path(numba.origin).with_name("_version.py"))]
    return hashlib.sha256(b"\0".join([*map(str.encode, parts), *contents])).hexdigest()


def machine_code(kernel: str, target: Target) -> bytes:
    """The cache only ever saves time: whatever is wrong with it, the kernel is compiled and used."""
    key = cache_key(kernel, target)
    try:
        path = cache_folder() / "kernels" / f"{key[:32]}.bin"
    except RuntimeError:  # no home folder
        return compile_kernel(kernel, target)
    if code := _read(path, key):
        return code

    from filelock import FileLock

    with ExitStack() as held:
        # Of several processes that start together, one compiles and the others wait for it.
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock"), timeout=LOCK_SECONDS))
        if code := _read(path, key):
            return code
        code = compile_kernel(kernel, target)
        if cache_key(kernel, target) == key:  # or else the sources changed meanwhile
            with suppress(OSError):
                write_whole(path, _header(key, code) + code)
        return code


def _header(key: str, code: bytes) -> bytes:
    return CACHE_FORMAT + hashlib.sha256(key.encode() + code).digest()


def _read(path: Path, key: str) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    code = content[len(_header(key, b"")) :]
    return code if content.startswith(_header(key, code)) else None


def compile_kernel(kernel: str, target: Target) -> bytes:
    # The same modules as here, wherever they came from.
    root, folders = str(Path(__file__).parents[3]), [str(folder) for folder in sys.path if folder]
    environment: dict[str, str | None] = {name: None for name in os.environ if name.startswith("NUMBA_")}
    environment |= {
        "NUMBA_CPU_NAME": target.cpu,
        "NUMBA_CPU_FEATURES": target.features,
        "NUMBA_OPT": "0",  # the compiler optimizes the whole once, instead of each function and again its callers
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(folders if root in folders else [root, *folders]),
    }
    try:
        with CallProcess(environment, quiet=True) as child:
            return bytes(child.call("tinygpt.engines.fused.compiler:object_file", kernel))
    except ChildLost as loss:
        if str(loss) in ("SIGKILL", "SIGTERM", "SIGXCPU"):  # An accident must not decide a run's engine.
            raise TinyGPTError(f"the kernel's compiler was ended by {loss}. Free some memory, and try again.") from None
        reason = f"the compiler ended with {loss}. {loss.last_line}"
    except Exception as error:  # Even importing Numba may fail.
        reason = str(error).partition("\n")[0]
    raise CompileError(f"the {kernel} kernel cannot be compiled here ({reason.strip()})")
