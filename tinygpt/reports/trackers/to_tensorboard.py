"""Writing runs as TensorBoard's event files: a folder for each sweep, and in it one for each run."""

# mypy: disable-error-code=import-untyped
import io
from collections.abc import Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from tinygpt.reports.trackers.tracked_runs import TrackedRun
from tinygpt.system.errors import InputError
from tinygpt.system.paths import write_whole
from tinygpt.system.store_paths import slug

_FILE = "events.out.tfevents.0.tinygpt"


def add_runs(sweep: str, runs: Sequence[TrackedRun], output: str) -> int:
    if "://" in output:
        raise InputError("for TensorBoard, --output is a folder on this machine.")
    folder = Path(output).expanduser() / slug(sweep)
    present = {file.parent.name.rpartition("-")[2] for file in folder.glob(f"*/{_FILE}")}
    missing = [run for run in runs if run.run_id not in present]
    try:
        for run in missing:
            write_whole(folder / f"{slug(run.label)}-{run.run_id}" / _FILE, _events(run))
    except OSError as error:
        raise InputError(f"cannot write to {output}: {error.strerror}. Give --output another folder.") from None
    return len(missing)


def _events(run: TrackedRun) -> bytes:
    """The store has no time for each step, so the steps are spread evenly over the run's time."""
    start, end = run.started_at.timestamp(), run.finished_at.timestamp()
    last = max([1, *(step for _, step, _ in run.scalars)])
    events = [
        Event(wall_time=start, file_version="brain.Event:2"),
        Event(wall_time=start, summary=hparams_pb(run.settings, run.run_id, start)),
    ]
    for name, step, value in sorted(run.scalars, key=lambda scalar: scalar[1]):
        summary = Summary(value=[Summary.Value(tag=name, simple_value=value)])
        events.append(Event(wall_time=start + (end - start) * step / last, step=step, summary=summary))
    writer = RecordWriter(file := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    return file.getvalue()
