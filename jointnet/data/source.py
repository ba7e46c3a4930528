"""The interface that simulated scenes and array recordings share: examples that load in batches."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from jointnet.data.batch import Batch
from jointnet.io.audio_decoder import DamagedAudioError


class DeferredBatch(Protocol):
    """The output of a data loader worker: a `Batch`, or dry speech that is rendered into one on the device."""

    def to(self, device: torch.device) -> Batch:
        """The finished batch on `device`. Copies are non-blocking, and `lengths` stays on the host."""

    def pin_memory(self) -> "DeferredBatch": ...


class Example(Protocol):
    """A description of one example, without its audio."""

    @property
    def name(self) -> str: ...

    @property
    def seconds(self) -> float: ...

    @property
    def shape(self) -> tuple[int, int]:
        """The talker count and the microphone count."""


class Source(Protocol):
    def verify(self, example: Any) -> None:
        """Raise `DamagedAudioError` if the example's audio cannot be loaded."""

    def load(self, examples: Sequence[Any], sample_count: int | None = None) -> DeferredBatch:
        """Read the examples' audio, zero-padded to `sample_count` samples or else to the longest."""


def partition_by_damage(source: Source, examples: Sequence[Example]) -> tuple[list[Example], dict[str, str]]:
    """The readable examples, and the error message of each other one by its name."""
    readable_examples = []
    errors = {}
    for example in examples:
        try:
            source.verify(example)
            readable_examples.append(example)
        except DamagedAudioError as error:
            errors[example.name] = str(error)
    return readable_examples, errors
