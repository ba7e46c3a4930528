"""The loss terms.

A term maps a `Step` to each example's summed loss and its label count, both (batch,), or to None if the model or
the batch lacks what it needs. Every head of the recognizer is a term under the head's name.

No built-in term reads a device tensor on the host: whether it applies follows from the labels' host-side masks.
"""

from jointnet.layers.registry import COMPONENTS
from jointnet.train.losses import clustering, diarization, directions, signals  # noqa: F401  (importing them registers their terms)
from jointnet.train.losses.step import Step, Term

__all__ = ["BUILTIN_TERMS", "DOA_TERMS", "SIGNAL_TERMS", "Step", "Term", "list_loss_names"]

DOA_TERMS = frozenset({"doa", "emd", "accdoa"})
"""With one of these, the DOA labels determine the PIT permutation."""
SIGNAL_TERMS = frozenset({"mask", "signal", "snr", "spectrum"})
"""With one of these, and no DOA term, the target signals determine it."""
BUILTIN_TERMS = DOA_TERMS | SIGNAL_TERMS | {"activity", "choice", "clustering", "uniform", "vad"}


def list_loss_names() -> set[str]:
    """The valid keys of a config's `loss` section."""
    return {*COMPONENTS["loss"], *COMPONENTS["head"]}
