"""Child processes that cannot outlive their parent, however it dies.

The child holds one end of a pipe and the parent the other. When the pipe closes, the child ends, with its own children.
"""

import os
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

Stream = int | IO[bytes] | None


class ChildProcess(subprocess.Popen[bytes]):
    """Runs `python -m MODULE ARGUMENTS`, in a process group of its own so that Ctrl-C reaches only the parent.

    It has this process's environment with the given changes, where None removes a variable.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str | None],
        *,
        stdin: Stream = subprocess.DEVNULL,
        stdout: Stream = None,
        stderr: Stream = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        theirs, ours = os.pipe()
        self._parent_end = os.fdopen(ours, "wb")
        try:
            super().__init__(
                [sys.executable, "-P", "-m", "tinygpt.system.child_process", str(theirs), *command],
                env={name: it for name, it in {**os.environ, **environment}.items() if it is not None},
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs, *pass_fds],
                process_group=0,
            )
        finally:
            os.close(theirs)

    def end(self, grace: float = 0) -> None:
        """Stop the process and wait for it. With `grace`, it first gets SIGTERM and that many seconds to exit."""
        if grace:
            self.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.wait(grace)
        self.kill()
        self.wait()
        self._parent_end.close()


def is_slurm_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)  # Nothing is ever written, so this returns only when the parent's end closes.
    import psutil

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, args=[int(sys.argv[1])], daemon=True).start()
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
