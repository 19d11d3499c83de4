"""The keys of a sweep file's `[slurm]` table. They mean what they do for dask-jobqueue's `SLURMCluster`."""

import reprlib
from datetime import time
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError

from tinygpt.settings.section import Section
from tinygpt.system.errors import InputError, did_you_mean, reason_of

_Word = Annotated[
    str, BeforeValidator(lambda it: str(it) if isinstance(it, int | time) else it), Field(pattern=r"^\S+$")
]
"""TOML reads an account's number or a time without quotes as other types."""


class SlurmOptions(Section):
    """An unset key comes from Dask's configuration of `jobqueue.slurm`, where a site may have set it."""

    queue: _Word | None = None
    account: _Word | None = None
    cores: int | None = Field(None, ge=1, le=1024)
    memory: str | None = None
    walltime: _Word | None = None
    interface: _Word | None = None
    job_name: _Word | None = None
    job_cpu: int | None = Field(None, ge=1)
    job_mem: _Word | None = None
    job_extra_directives: list[str] | None = None
    job_directives_skip: list[str] | None = None
    job_script_prologue: list[str] | None = None
    shebang: str | None = None
    python: str | None = None
    worker_extra_args: list[str] | None = None
    death_timeout: int | None = Field(None, ge=1)
    local_directory: _Word | None = None
    log_directory: str | None = None
    shared_temp_directory: str | None = None
    scheduler_options: dict[str, str | int] = Field(default_factory=dict)

    def with_key(self, key: str, value: Any) -> Self:
        if key in ("security", "protocol", "processes", "nanny", "n_workers"):
            raise InputError(f"slurm.{key} is set by tinygpt, whose jobs each have one worker behind TLS. Remove it.")
        if key in (f"scheduler_options.{it}" for it in ("host", "port", "interface")):
            key, value = "scheduler_options", self.scheduler_options | {key.partition(".")[2]: value}
        elif key not in (known := [it for it in type(self).model_fields if it != "scheduler_options"]):
            hint = did_you_mean(key.replace("partition", "queue"), known)
            advice = ' Give other options of sbatch as job_extra_directives = ["--qos=long"].'
            raise InputError(f"[slurm] has no key {reprlib.repr(key)}.{hint or advice}")
        try:
            return self.model_validate(self.model_dump(exclude_unset=True) | {key: value})
        except ValidationError as error:
            reason = reason_of(error.errors()[0])
            reason = "should have no spaces" if "pattern" in reason else reason
            advice = ', such as "8GB"' if key == "memory" else ""
            raise InputError(f"slurm.{key} is {reprlib.repr(value)}, but {reason}{advice}") from None
