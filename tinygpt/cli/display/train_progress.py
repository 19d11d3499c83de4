"""What `tinygpt train` shows: JSON lines on standard output, and progress on standard error."""

import json
import os
import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self

from tinygpt.reports.text.formatting import visible, visible_lines

if TYPE_CHECKING:
    from tinygpt.cli.display.train_panel import TrainPanel
    from tinygpt.outcomes import Outcome

_LOG_SECONDS = 30


class TrainDisplay:
    def __init__(self, *, as_json: bool = False) -> None:
        """With `as_json`, standard output gets only the last line, with the run's metrics added."""
        self._as_json = as_json
        self._panel: TrainPanel | None = None
        self._logged_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._panel:
            self._panel.close()
            self._panel = None

    def show(self, event: dict[str, Any]) -> None:
        step, steps = event["step"], event["steps"]
        match event["event"]:
            case "start":
                self._note(
                    "{recipe}: {parameters:,} parameters, vocabulary {vocabulary:,}, {training_tokens:,} training and "
                    "{validation_tokens:,} validation tokens; {engine} engine, {device}, {precision}".format(**event)
                    + (f"; resuming after step {step}" if step else "")
                )
                if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
                    from tinygpt.cli.display.train_panel import TrainPanel  # Rich is slow to import.

                    self._panel = TrainPanel(step, steps)
            case "evaluation" if step < steps and not self._as_json:
                self._print({"step": step, "loss": {split: event[split] for split in ("training", "validation")}})
            case "batch" if not self._as_json:
                self._print({"step": step, "batch_loss": event["loss"]})
            case "epoch":
                part = "" if event["whole"] else " (in part)"
                self._note(f"epoch {event['epoch']}{part}: mean training loss {event['loss']:.4f}")
            case "predictions":
                self._note(f"step {step}, text:      {event['text']!r}\nstep {step}, predicted: {event['predicted']!r}")
            case "progress" if event["loss"] is not None and self._panel:
                self._panel.update(event)
            case "progress" if event["loss"] is not None and time.monotonic() - self._logged_at >= _LOG_SECONDS:
                self._logged_at = time.monotonic()
                self._note(f"step {step} of {steps}: loss {event['loss']:.4f}, rate {event['learning_rate']:.3g}")

    def finish(self, outcome: "Outcome", output: str) -> None:
        if "sample" in outcome.extra:
            self._note(
                "sample:\n"
                + "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in outcome.extra["sample"])
            )
        metrics = outcome.figures
        if metrics.bits_per_byte is not None:
            self._note(f"{metrics.bits_per_byte:.4f} bits per byte on the validation text")
        losses = {"training": metrics.training_loss, "validation": metrics.validation_loss}
        final = outcome.final_metrics
        for name in sorted(final.keys() - {"gradient_norm"}):
            values = [f"{value:.4g} ({split})" for split, value in final[name].items() if value is not None]
            self._note(f"{visible(name)}: {', '.join(values) or 'no finite value at the last step'}")
        more = asdict(metrics) | {"final_metrics": final} if self._as_json else {}
        self._print({"loss_after": losses, "output": output} | more)

    def _print(self, line: dict[str, Any]) -> None:
        try:
            self._write(json.dumps(line), to_stderr=False)
        except BrokenPipeError:  # a reader such as `head` has left, which is no reason to lose the run
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def _note(self, text: str) -> None:
        self._write(visible_lines(text), to_stderr=True)

    def _write(self, text: str, *, to_stderr: bool) -> None:
        if self._panel and (to_stderr or sys.stdout.isatty()):
            self._panel.print_above(text)
        else:
            print(text, file=sys.stderr if to_stderr else sys.stdout, flush=True)
