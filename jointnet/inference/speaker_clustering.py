"""Diarization by voice and position: agglomerative clustering of streams on the log odds of being one speaker."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from jointnet.extract.speaker_calibration import SpeakerCalibration
from jointnet.inference.spatial_signature import compare_signatures
from jointnet.inference.voice_comparison import compute_voice_log_odds

WINDOW_STREAMS = 600
"""Longer recordings are clustered window by window, which keeps time and memory linear."""
MAX_SIGNATURES_PER_GROUP = 12


@dataclass(eq=False)
class StreamDescriptor:
    """What diarization knows of one stream of one chunk."""

    chunk_index: int
    speech_seconds: float
    embedding: Tensor
    rtf: Tensor
    correlations: dict["StreamDescriptor", float] = field(default_factory=dict)
    """The normalized correlation with the streams that cover some of the same samples, of this chunk and the last."""


def _sum_embeddings(group: list[StreamDescriptor]) -> Tensor:
    return torch.stack([stream.speech_seconds * stream.embedding for stream in group]).sum(0)


class _Clusters:
    """Sufficient statistics of groups of streams. All matrices are (group, group)."""

    def __init__(
        self,
        groups: list[list[StreamDescriptor]],
        signatures: dict[StreamDescriptor, Tensor],
        settings: SpeakerCalibration,
    ) -> None:
        self.groups = groups
        self.settings = settings
        self.seconds = torch.tensor([sum(stream.speech_seconds for stream in group) for group in groups])
        self.embedding_sums = torch.stack([_sum_embeddings(group) for group in groups])
        self.sizes = torch.tensor([float(len(group)) for group in groups])
        self.spatial = self._compare_positions(signatures)
        self.continuity = torch.zeros(len(groups), len(groups))
        self.conflicts = torch.zeros(len(groups), len(groups))
        indices = {stream: index for index, group in enumerate(groups) for stream in group}
        for stream, index in indices.items():
            for other, correlation in stream.correlations.items():
                if other in indices:
                    self._add_link(index, indices[other], correlation, other.chunk_index == stream.chunk_index)

    def _compare_positions(self, signatures: dict[StreamDescriptor, Tensor]) -> Tensor:
        """Return the similarity of the closest two streams of every two groups, since a speaker may have moved."""
        samples = [
            (index, signatures[stream])
            for index, group in enumerate(self.groups)
            for stream in group[:: -(-len(group) // MAX_SIGNATURES_PER_GROUP)]
        ]
        indices = torch.tensor([index for index, _ in samples])
        similarity = compare_signatures(torch.stack([signature for _, signature in samples]))
        similarity = similarity.nan_to_num(self.settings.spatial_midpoint).flatten()
        pairs = (indices[:, None] * len(self.groups) + indices).flatten()
        return (
            torch.full((len(self.groups) ** 2,), -1.0)
            .scatter_reduce(0, pairs, similarity, "amax")
            .view(len(self.groups), -1)
        )

    def _add_link(self, first: int, second: int, correlation: float, is_same_chunk: bool) -> None:
        is_same_signal = min(max(2.5 * correlation - 0.75, 0.0), 1.0)
        for pair in ((first, second), (second, first)):
            self.continuity[pair] += is_same_signal
            self.conflicts[pair] += is_same_chunk * (1 - is_same_signal)

    def compute_log_odds(self) -> Tensor:
        settings = self.settings
        voice = compute_voice_log_odds(self.embedding_sums, self.seconds, settings)
        position = ((self.spatial - settings.spatial_midpoint) / settings.spatial_width).tanh() * settings.spatial_nats
        smaller_size = torch.minimum(self.sizes[:, None], self.sizes)
        links = settings.continuity_nats * self.continuity - settings.conflict_nats * self.conflicts
        return (voice + position + links / smaller_size.sqrt() + settings.prior_nats).fill_diagonal_(-torch.inf)

    def merge(self, kept: int, removed: int) -> None:
        remaining = torch.arange(len(self.groups)) != removed
        self.groups[kept] += self.groups[removed]
        del self.groups[removed]
        for name in ("seconds", "embedding_sums", "sizes"):
            values = getattr(self, name)
            values[kept] += values[removed]
            setattr(self, name, values[remaining])
        for name, combine in (("spatial", torch.maximum), ("continuity", torch.add), ("conflicts", torch.add)):
            matrix = getattr(self, name)
            matrix[kept] = matrix[:, kept] = combine(matrix[kept], matrix[removed])
            setattr(self, name, matrix[remaining][:, remaining])


def cluster_by_voice_and_position(
    streams: Sequence[StreamDescriptor], signatures: Tensor, settings: SpeakerCalibration, speaker_count: int | None
) -> list[list[StreamDescriptor]]:
    """Merge the likeliest two groups until none are likely to be one speaker, or until `speaker_count` remain.

    `streams` are in order of time, and `signatures` (stream, bin, mic) are theirs.
    """
    signature_by_stream = dict(zip(streams, signatures, strict=True))
    groups: list[list[StreamDescriptor]] = []
    for start in range(0, len(streams), WINDOW_STREAMS):
        groups += [[stream] for stream in streams[start : start + WINDOW_STREAMS]]
        clusters = _Clusters(groups, signature_by_stream, settings)
        forces_count = speaker_count is not None and start + WINDOW_STREAMS >= len(streams)
        while len(groups) > (speaker_count or 1):
            log_odds = clusters.compute_log_odds()
            if log_odds.max() <= 0 and not forces_count:
                break
            clusters.merge(*sorted(divmod(int(log_odds.argmax()), len(groups))))
    return groups
