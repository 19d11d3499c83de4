"""What happens in what order. `sweep` is the main job; start there."""

from tinygpt.flows.nightly import nightly
from tinygpt.flows.report import report
from tinygpt.flows.sweep import sweep
from tinygpt.flows.train import train
from tinygpt.flows.try_idea import try_idea

__all__ = ["nightly", "report", "sweep", "train", "try_idea"]
