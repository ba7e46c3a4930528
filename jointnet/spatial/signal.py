"""Batched audio types that the stages exchange."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from jointnet.spatial.array import Array
from jointnet.spatial.control import longest, shortcut
from jointnet.spatial.numerics import broadcast_per_example, make_length_mask
from jointnet.spatial.stft import Stft
from jointnet.spatial.whitening import Whitened
from jointnet.utils.caching import lazy_property


class Signal:
    """Audio with a lazily computed waveform and STFT, both cached and zero in the padding.

    `data` is a real waveform (batch, ..., sample) or a complex spectrum (batch, ..., freq, frame). `lengths` (batch,)
    is in samples in both cases, and stays on the CPU. Cached tensors are computed with gradients enabled, even if the
    first access is under `no_grad`. `max_length` is the maximum of `lengths`; passing it avoids reading a tensor, which
    would break a compiled graph.
    """

    def __init__(
        self, data: Tensor, lengths: Tensor | None = None, stft: Stft | None = None, max_length: int | None = None
    ) -> None:
        if lengths is None and data.is_complex():
            raise ValueError("`lengths` (in samples) is required when `data` is a complex spectrum.")
        self.lengths = torch.full((len(data),), data.shape[-1]) if lengths is None else lengths.cpu()
        self.max_length = longest(self.lengths) if max_length is None else max_length
        self.stft = stft or Stft()
        self.device = data.device
        self._data = data

    def with_data(self, data: Tensor) -> "Signal":
        """Wrap another waveform or spectrum that has this signal's lengths and STFT."""
        return Signal(data, self.lengths, self.stft, self.max_length)

    @lazy_property
    def frames(self) -> Tensor:
        """(batch,): the STFT frame count of every example."""
        return self.stft.frames(self.lengths)

    @lazy_property
    def frame_mask(self) -> Tensor:
        """(batch, frame): false in the padding."""
        return make_length_mask(self.frames, self.stft.frames(self.max_length), self.device)

    @lazy_property
    def frequencies(self) -> Tensor:
        """(freq,): the bin frequencies in Hz."""
        return self.stft.frequencies(self.device)

    @lazy_property
    @torch.enable_grad()
    def waveform(self) -> Tensor:
        """(batch, ..., sample)."""
        data = self._data
        if data.is_complex():
            data = self.stft.synthesize(self.spectrum, self.max_length)
        return _zero_padding(data, self.lengths, self.max_length)

    @lazy_property
    @torch.enable_grad()
    def spectrum(self) -> Tensor:
        """(batch, ..., freq, frame)."""
        return self._compute_spectrum()

    def _compute_spectrum(self) -> Tensor:
        if self._data.is_complex():
            return _zero_padding(self._data, self.frames, self.stft.frames(self.max_length))
        return self.stft.analyze(self.waveform)


def _zero_padding(data: Tensor, lengths: Tensor, max_length: int) -> Tensor:
    """Truncate the last axis to `max_length`, and zero every example beyond its length."""
    data = data if shortcut(max_length >= data.shape[-1]) else data[..., :max_length]
    if shortcut(lengths.min() == max_length):
        return data
    return torch.where(broadcast_per_example(make_length_mask(lengths, max_length, data.device), data), data, 0)


class Mixture(Signal):
    """A multichannel signal (batch, mic, ...) with its array. Channels outside `array.channel_mask` are zeroed."""

    def __init__(self, data: Tensor, array: Array, lengths: Tensor | None = None, stft: Stft | None = None) -> None:
        channel_mask = array.channel_mask
        if data.shape[:2] != channel_mask.shape:
            raise ValueError(
                f"`data` has (batch, mic) = {tuple(data.shape[:2])}, but `array` has {tuple(channel_mask.shape)}."
            )
        masked = torch.where(channel_mask.view(*channel_mask.shape, *[1] * (data.ndim - 2)), data, 0)
        super().__init__(masked, lengths, stft)
        self.array = array

    def _compute_spectrum(self) -> Tensor:
        """(batch, mic, freq, frame), laid out so that the (mic, frame) matrix of every frequency is contiguous."""
        return super()._compute_spectrum().transpose(1, 2).contiguous().transpose(1, 2)

    @lazy_property
    @torch.enable_grad()
    def reference(self) -> Signal:
        """(batch, 1, ...): the reference microphone, which is the first unmasked channel."""
        batch_indices = torch.arange(len(self.lengths), device=self.device)
        return self.with_data(self._data[batch_indices, self.array.reference.argmax(-1), None])

    @lazy_property
    @torch.enable_grad()
    def whitened(self) -> Whitened:
        return Whitened(self.spectrum, self.array, self.stft)


@dataclass(frozen=True, eq=False)
class Streams:
    """The per-talker output of an extractor, which is also the input of the next extractor in a chain."""

    signal: Signal
    """(batch, talker, channel, ...): one channel, or two for binaural output."""
    mask_logits: Tensor | None = None
    """(batch, talker, freq, frame): the log odds that the talker dominates a bin of the mixture."""
    weights: Tensor | None = None
    """(batch, talker, block, freq, mic): the weights w of the last beamformer, whose output is wᴴy."""
    source: Signal | None = None
    """The mono signal that a binaural `signal` was rendered from. Averaging the ears would comb-filter it."""

    @property
    def speech_signal(self) -> Signal:
        """(batch, talker, channel, ...): the signal that is recognized and scored."""
        return self.source or self.signal

    @property
    def waveform(self) -> Tensor:
        """(batch, talker, sample): the mono waveform that is recognized and scored."""
        return self.speech_signal.waveform.mean(2)

    @classmethod
    def mono(
        cls, spectrum: Tensor, like: Signal, mask_logits: Tensor | None = None, weights: Tensor | None = None
    ) -> "Streams":
        """Build mono streams from `spectrum` (batch, talker, freq, frame), with the lengths and STFT of `like`."""
        return cls(like.with_data(spectrum[:, :, None]), mask_logits, weights)

    def apply_gain(self, gain: Tensor) -> "Streams":
        """Multiply every channel by `gain` (batch, talker, freq, frame)."""

        def scale_signal(signal: Signal) -> Signal:
            return signal.with_data(signal.spectrum * gain[:, :, None])

        return replace(self, signal=scale_signal(self.signal), source=self.source and scale_signal(self.source))
