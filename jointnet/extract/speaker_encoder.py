"""Voice embeddings, which let diarization follow a speaker through a change of position."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchaudio.functional import melscale_fbanks

from jointnet.extract.speaker_calibration import SpeakerCalibration
from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import Extractor, State, register
from jointnet.spatial import Directions, Mixture, Streams
from jointnet.spatial.numerics import full_precision, make_safe_denominator, power

WINDOW_SAMPLES = 400
HOP_SAMPLES = 160
MEL_COUNT = 40
LAYER_COUNT = 3
INPUT_POWER = 1e-3
"""The network reads linear mel energies of speech at -30 dBFS."""
SEGMENT_FRAMES = 160
PAUSE_RANGE_DB = 24.0
"""Frames this far below the mean energy of their stream's speech are pauses, and are left out."""


@register("extractor", "speaker_encoder")
class SpeakerEncoder(Extractor):
    """A d-vector network (Wan et al., 2018) with the dimensions of Resemblyzer's, and a linear projection.

    It passes the streams through unchanged. `transcribe` calls `embed` on them, and weighs the result by `calibration`.
    Its weights are imported and fitted by a recipe, and no loss trains them.
    """

    needs_streams = True
    needs_geometry = False
    mel_filters: Tensor

    def __init__(self, width: PositiveInt = 256, calibration: SpeakerCalibration = SpeakerCalibration()) -> None:
        super().__init__()
        self.calibration = calibration
        self.lstm = nn.LSTM(MEL_COUNT, width, LAYER_COUNT, batch_first=True)
        self.linear = nn.Linear(width, width)
        self.projection = nn.Linear(width, width)
        filters = melscale_fbanks(
            WINDOW_SAMPLES // 2 + 1, 0, SAMPLE_RATE / 2, MEL_COUNT, SAMPLE_RATE, "slaney", "slaney"
        )
        self.register_buffer("mel_filters", filters, persistent=False)
        self.requires_grad_(False)

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        assert streams is not None
        return streams, None

    def embed(self, waveforms: Sequence[Tensor]) -> Tensor:
        """Return a unit-norm embedding (waveform, width) for each of `waveforms`, which hold one talker's speech."""
        return F.normalize(self.projection(self.compute_d_vectors(waveforms)))

    @full_precision
    def compute_d_vectors(self, waveforms: Sequence[Tensor]) -> Tensor:
        """Return (waveform, width): the mean of the network's unit-norm outputs over segments of about 1.6 s."""
        features = [self._compute_features(waveform) for waveform in waveforms]
        segments = [mel.tensor_split(max(1, round(len(mel) / SEGMENT_FRAMES))) for mel in features]
        flat_segments = [segment for waveform_segments in segments for segment in waveform_segments]
        outputs = self.lstm(pad_sequence(flat_segments, batch_first=True))[0]
        last_outputs = outputs[range(len(outputs)), [len(segment) - 1 for segment in flat_segments]]
        vectors = F.normalize(self.linear(last_outputs).relu())
        return F.normalize(torch.stack([rows.mean(0) for rows in vectors.split([len(rows) for rows in segments])]))

    def _compute_features(self, waveform: Tensor) -> Tensor:
        frames = F.pad(waveform, (0, WINDOW_SAMPLES)).unfold(0, WINDOW_SAMPLES, HOP_SAMPLES)
        energy = frames.square().mean(1)
        smoothed = F.max_pool1d(energy[None], 7, 1, 3)[0]
        is_speech = smoothed >= energy.mean() * 10 ** (-PAUSE_RANGE_DB / 10)
        spectrum = torch.fft.rfft(frames[is_speech] * torch.hann_window(WINDOW_SAMPLES, device=frames.device))
        return power(spectrum) @ self.mel_filters * (INPUT_POWER / make_safe_denominator(energy[is_speech].mean()))
