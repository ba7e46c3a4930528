"""A causal, recurrent time-domain extractor, after the directional recurrent network (Pandey et al., 2024)."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import Extractor, State, register
from jointnet.layers.doa_encoding import DOA_ENCODING_SIZE, encode_doa
from jointnet.layers.fixed_array import FixedArray
from jointnet.layers.recurrent import CausalLstm
from jointnet.spatial import Directions, Geometry, Mixture, Signal, Streams
from jointnet.spatial.array import SPEED_OF_SOUND
from jointnet.spatial.numerics import full_precision, make_safe_denominator

HOPS_PER_WINDOW = 3
SINC_HALF_WIDTH = 8
"""The half-width, in samples, of the Hann-windowed sinc filter that applies a fractional delay."""


@register("extractor", "drn")
class Drn(Extractor):
    """For a fixed array. Outputs `hop` samples per step, and accepts a different DOA for each step.

    The channels are time-aligned to the talker and projected. LSTMs, whose input is scaled by a DOA encoding, gate the
    mean of the projections. The look-ahead is `hop` samples plus the half-width of the alignment filters.
    """

    carries_state = False
    is_steered = True

    def __init__(
        self, hop: PositiveInt = 32, width: PositiveInt = 96, layers: PositiveInt = 2, *, array: Geometry | None
    ) -> None:
        super().__init__()
        self.hop = hop
        self.window_size = HOPS_PER_WINDOW * hop
        self.array = FixedArray(array)
        max_delay = int(torch.pdist(self.array.positions).max() * SAMPLE_RATE / SPEED_OF_SOUND)
        self.margin = SINC_HALF_WIDTH + max_delay
        self.lookahead = (hop + self.margin) / SAMPLE_RATE
        self.analysis = nn.Linear(self.window_size, self.window_size, bias=False)
        self.synthesis = nn.Linear(self.window_size, hop, bias=False)
        self.encode = nn.Linear(2 * self.window_size, width)
        self.norm = nn.LayerNorm(width)
        self.scales = nn.ModuleList(nn.Linear(DOA_ENCODING_SIZE, width) for _ in range(layers))
        self.recurrent = nn.ModuleList(CausalLstm(width, width) for _ in range(layers))
        self.gate = nn.Linear(width, self.window_size)
        with torch.no_grad():  # A DCT-IV and its inverse, so that the untrained network is close to delay-and-sum.
            centres = torch.arange(self.window_size) + 0.5
            basis = (centres[:, None] * centres * (torch.pi / self.window_size)).cos() * (2 / self.window_size) ** 0.5
            self.analysis.weight.copy_(basis)
            self.synthesis.weight.copy_(basis[-hop:])

    @full_precision
    def _align_windows(
        self, windows: Tensor, mixture: Mixture, directions: Directions, block_indices: Tensor
    ) -> Tensor:
        """Map (batch, mic, step, window + 2 · margin) to (batch, talker, mic, step, window), with each talker's delays
        to the reference microphone removed. `block_indices` (step,) is each step's block in `directions`."""
        one_hertz = windows.new_ones(1)  # No phase wraps at this frequency.
        steering = directions.steering(mixture.array, one_hertz)[..., 0, :].movedim(-1, 1)
        phase = self.array.reorder_channels(torch.where(steering == 0, 1, steering).angle(), mixture.array)
        lead_samples = (phase * (SAMPLE_RATE / (2 * torch.pi))).transpose(1, 2)
        if directions.block_frames is not None:
            lead_samples = lead_samples[..., block_indices]
        offsets = torch.arange(-self.margin, self.margin + 1, device=windows.device) + lead_samples[..., None]
        taper = (offsets * (torch.pi / 2 / SINC_HALF_WIDTH)).clamp(-torch.pi / 2, torch.pi / 2).cos().square()
        fft_size = windows.shape[-1]
        spectra = torch.fft.rfft(windows)[:, None] * torch.fft.rfft(offsets.sinc() * taper, fft_size).conj()
        return torch.fft.irfft(spectra, fft_size)[..., : self.window_size]

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        sample_count = mixture.waveform.shape[-1]
        padding = self.window_size - self.hop + self.margin, -sample_count % self.hop + self.margin
        padded = F.pad(self.array.reorder_channels(mixture.waveform, mixture.array), padding)
        windows = padded.unfold(-1, self.window_size + 2 * self.margin, self.hop)
        frame_indices = torch.arange(windows.shape[2], device=windows.device) * self.hop // mixture.stft.hop
        aligned = self._align_windows(windows, mixture, directions, frame_indices // (directions.block_frames or 1))
        scale = make_safe_denominator(aligned.square().mean((2, 4), keepdim=True)).sqrt()
        projected = self.analysis(aligned / scale).float()
        channel_mean = projected.mean(2)
        channel_variance = (projected - channel_mean[:, :, None]).square().mean(2)
        coherent_level = (channel_mean.square() + 1e-3).log() / 4
        incoherent_level = (channel_variance + 1e-3).log() / 4
        hidden = self.norm(self.encode(torch.cat([coherent_level, incoherent_level], -1)))

        doa_encoding = encode_doa(directions, mixture.frame_mask.shape[1])
        if directions.block_frames is not None:
            doa_encoding = doa_encoding[:, :, frame_indices]
        for lstm, doa_projection in zip(self.recurrent, self.scales, strict=True):
            hidden = hidden + lstm((hidden * (1 + doa_projection(doa_encoding))).flatten(0, 1))[0].view_as(hidden)
        gate = (self.gate(hidden) + coherent_level - incoherent_level).sigmoid()
        waveform = (self.synthesis(channel_mean * gate).float() * scale[:, :, 0]).flatten(2)
        return Streams(Signal(waveform[:, :, None, :sample_count], mixture.lengths, mixture.stft)), None
