"""The reference energy that makes a stage's features gain-invariant."""

from torch import Tensor

from jointnet.layers.stage import State
from jointnet.spatial.numerics import compute_mean_energy, make_safe_denominator
from jointnet.spatial.recursive_statistics import compute_running_mean


def compute_reference_energy(energy: Tensor, frame_counts: Tensor, causal: bool, state: State) -> tuple[Tensor, State]:
    """Average `energy` (batch, ..., freq, frame) over the utterance, or recursively if `causal`.

    Returns a nonzero mean (batch, ..., 1, frame or 1), and the state.
    """
    if not causal:
        return make_safe_denominator(compute_mean_energy(energy, frame_counts)), None
    running_mean, state = compute_running_mean(energy.mean(-2, keepdim=True), state)
    return make_safe_denominator(running_mean), state
