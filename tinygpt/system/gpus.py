"""The CUDA GPUs that this process may use.

A short-lived child process asks the driver. Asking opens a CUDA context on each GPU, which would hold hundreds of
megabytes there for as long as the process lives.
"""

import json
import os
import subprocess
from functools import cache
from typing import NamedTuple

from tinygpt.system.child_process import ChildProcess
from tinygpt.system.errors import InputError

_PATIENCE_SECONDS = 120


class GPU(NamedTuple):
    name: str
    """As CUDA_VISIBLE_DEVICES would give it."""
    free_bytes: int
    total_bytes: int
    has_bfloat16: bool


def read_gpus() -> list[GPU]:
    """The GPUs as they are now. One that cannot be opened, because it is full or held exclusively, is left out."""
    child = ChildProcess(["tinygpt.system.gpus"], {}, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        answer, errors = child.communicate(timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        answer, errors = b"", b"the driver does not answer"
    finally:
        child.end()
    if child.returncode:
        reason = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(f"cannot use this machine's GPUs: {reason}. Check nvidia-smi, or use --device cpu.")
    return [GPU(*facts) for facts in json.loads(answer.splitlines()[-1])]


@cache
def known_gpus() -> list[GPU]:
    """The GPUs as they were when first asked for. That takes seconds."""
    return read_gpus()


def _ask_driver() -> list[GPU]:
    import torch

    found, failure = [], ""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    for index in range(torch.cuda.device_count()):
        name = chosen.split(",")[index].strip() if chosen else str(index)
        try:
            torch.cuda.set_device(index)
            free, total = torch.cuda.mem_get_info(index)
            found.append(GPU(name, free, total, torch.cuda.is_bf16_supported(including_emulation=False)))
        except RuntimeError as error:
            failure = str(error).partition("\n")[0]
    if failure and not found:
        raise SystemExit(failure)
    return found


if __name__ == "__main__":
    print(json.dumps(_ask_driver()))
