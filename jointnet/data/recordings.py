"""Array recordings as examples."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jointnet.data.batch import Batch, Labels, stack_padded
from jointnet.data.clips import Clip
from jointnet.inference.channel_faults import compute_channel_mask
from jointnet.io.audio import read_audio
from jointnet.spatial import Geometry


def _read_targets(clip: Clip, sample_count: int) -> Tensor:
    """(talker, sample), with zeros for a talker without a target."""
    targets = torch.zeros(len(clip.talkers), sample_count)
    for row, talker in zip(targets, clip.talkers, strict=True):
        if talker.target is not None:
            target = read_audio(talker.target, clip.start, clip.seconds)[0, :sample_count]
            row[: len(target)] = target
    return targets


def _make_labels(clips: Sequence[Clip], lengths: list[int]) -> Labels:
    has_targets = torch.tensor([all(talker.target is not None for talker in clip.talkers) for clip in clips])
    texts = [[talker.text or "" for talker in clip.talkers] for clip in clips]
    return Labels(
        counts=torch.tensor([len(clip.talkers) for clip in clips]),
        azimuth=stack_padded([torch.tensor([talker.azimuth or 0.0 for talker in clip.talkers]) for clip in clips]),
        elevation=stack_padded([torch.tensor([talker.elevation for talker in clip.talkers]) for clip in clips]),
        has_azimuth=torch.tensor([all(talker.azimuth is not None for talker in clip.talkers) for clip in clips]),
        targets=stack_padded(list(map(_read_targets, clips, lengths))) if has_targets.any() else None,
        has_targets=has_targets,
        texts=[clip_texts if all(clip_texts) else None for clip_texts in texts],
    )


class Recordings:
    """Loads clips of array recordings, with faulty channels masked. `seed` is that of their order in training."""

    def __init__(self, clips: Sequence[Clip], seed: int) -> None:
        self.clips = clips
        self.seed = seed
        self._channel_masks: dict[Clip, Tensor] = {}

    def verify(self, example: Clip) -> None:
        example.verify()
        _read_targets(example, 0)

    def load(self, examples: Sequence[Clip], sample_count: int | None = None) -> Batch:
        waveforms = [clip.read()[:, :sample_count] for clip in examples]
        lengths = [waveform.shape[1] for waveform in waveforms]
        for clip, waveform in zip(examples, waveforms, strict=True):
            if clip not in self._channel_masks:
                self._channel_masks[clip] = compute_channel_mask(waveform, clip.channels, clip.name)
        array = Geometry.stack([clip.geometry for clip in examples if clip.geometry])
        return Batch(
            names=[clip.name for clip in examples],
            waveform=stack_padded(waveforms, sample_count),
            lengths=torch.tensor(lengths),
            array=array.with_channel_mask(stack_padded([self._channel_masks[clip] for clip in examples]).bool()),
            labels=_make_labels(examples, lengths),
        )
