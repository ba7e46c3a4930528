"""A causal U-Net on three steered beams, after CDUNet (Wen et al., 2025)."""

from dataclasses import replace
from itertools import pairwise
from typing import Annotated

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from jointnet.extract.beamformers import Superdirective
from jointnet.layers import Extractor, State, register
from jointnet.layers.doa_encoding import make_complex_mask
from jointnet.layers.recurrent import CausalLstm
from jointnet.spatial import Directions, Mixture, Stft, Streams
from jointnet.spatial.numerics import ceil_divide, make_safe_denominator, normalize_complex, power

FEATURE_COUNT = 10
LEVEL_FLOOR = 1e-4


def _compute_features(spectra: Tensor, state: tuple[Tensor | int, int]) -> tuple[Tensor, tuple[Tensor, int]]:
    """Map the target beam, the edge beams and the reference (4, batch, talker, freq, frame) to (feature, ...).

    The features are the target beam's level, and the other three's level and phase differences to it. Levels are
    relative to the reference microphone's cumulative mean energy, whose sum and frame count are the state.
    """
    previous_energy, previous_frame_count = state
    energy = power(spectra)
    cumulative_energy = previous_energy + energy[-1].mean(2, keepdim=True).cumsum(-1)
    frame_count = previous_frame_count + energy.shape[-1]
    frame_numbers = torch.arange(previous_frame_count + 1, frame_count + 1, device=energy.device)
    levels = (energy * (frame_numbers / make_safe_denominator(cumulative_energy)) + LEVEL_FLOOR).log()
    phases = normalize_complex(spectra[1:]) * normalize_complex(spectra[0]).conj()
    features = torch.cat([levels[:1] / 4 + 1, (levels[1:] - levels[0]).tanh(), phases.real, phases.imag])
    return features, (cumulative_energy[..., -1:], frame_count)


@register("extractor", "cdunet")
class CdUnet(Extractor):
    """Predicts a complex mask for a beam at the talker, from it, beams at the beamwidth's edges and the reference.

    Each entry of `channels` is an encoder level that halves the frequency axis. The bottleneck is an LSTM over time.
    It reads beams instead of microphones, so it works with any array.
    """

    is_steered = True
    lookahead = 0.0

    def __init__(
        self,
        channels: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (12, 16, 24),
        width: PositiveInt = 96,
        *,
        stft: Stft | None = None,
    ) -> None:
        super().__init__()
        bottleneck_size = ceil_divide((stft or Stft()).bins, 2 ** len(channels)) * channels[-1]
        level_sizes = list(pairwise([FEATURE_COUNT, *channels]))
        self.beamformer = Superdirective()
        self.down = nn.ModuleList(nn.Conv1d(outer, inner, 3, stride=2, padding=1) for outer, inner in level_sizes)
        self.up = nn.ModuleList(nn.Conv1d(inner, 2 * outer, 3, padding=1) for outer, inner in level_sizes)
        self.encode = nn.Linear(bottleneck_size, width)
        self.recurrent = CausalLstm(width, width)
        self.decode = nn.Linear(width, bottleneck_size)
        self.mask = nn.Linear(FEATURE_COUNT, 3)

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        level_state, recurrent_state = state or ((0, 0), None)
        beams = []
        for offset in (0, -0.5, 0.5):
            beam_directions = replace(directions, azimuth=directions.azimuth + offset * directions.beamwidth)
            beams.append(self.beamformer(mixture, beam_directions)[0].signal.spectrum[:, :, 0])
        spectra = torch.stack([*beams, mixture.reference.spectrum.expand_as(beams[0])])
        features, level_state = _compute_features(spectra, level_state)
        _, batch_size, talker_count, bin_count, frame_count = features.shape

        skips = [rearrange(features, "feature batch talker freq frame -> (batch talker frame) feature freq")]
        for convolution in self.down:
            skips.append(F.silu(convolution(skips[-1])))
        hidden = skips.pop()
        sequences = self.encode(hidden.reshape(batch_size * talker_count, frame_count, -1))
        context, recurrent_state = self.recurrent(sequences, recurrent_state)
        hidden = hidden + self.decode(context).reshape(hidden.shape)
        for convolution, skip in zip(reversed(self.up), reversed(skips), strict=True):
            upsampled = rearrange(convolution(hidden), "row (channel phase) freq -> row channel (freq phase)", phase=2)
            hidden = skip + F.silu(upsampled[..., : skip.shape[-1]])
        masks = make_complex_mask(self.mask(hidden.mT)).view(batch_size, talker_count, frame_count, bin_count).mT
        return Streams.mono(beams[0] * masks, mixture), (level_state, recurrent_state)
