"""Checkpoint averaging."""

from typing import Any

from torch import Tensor, nn


class CheckpointAverage:
    """A running mean of the weights at the last `count` scheduled checkpoints of a run. `state` is saved with them."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.state: dict[str, Any] = {"end": None, "steps": [], "weights": {}}

    def update(self, model: nn.Module, step: int, interval: int, max_steps: int) -> None:
        """Add the weights at `step` if it is among the last multiples of `interval`, or `max_steps`."""
        if self.state["end"] != max_steps:  # The run was extended, so the averaged steps are no longer its last.
            self.state = {"end": max_steps, "steps": [], "weights": {}}
        if self.count == 1 or step not in [*range(interval, max_steps, interval), max_steps][-self.count :]:
            return
        self.state["steps"].append(step)
        means: dict[str, Tensor] = self.state["weights"]
        for name, weight in model.state_dict().items():
            weight = weight.detach().to("cpu", copy=True)
            is_averaged = name in means and weight.is_floating_point()
            means[name] = means[name].lerp(weight, 1 / len(self.state["steps"])) if is_averaged else weight
