"""ESPnet's multichannel recognizer from its modules: DNN_Beamformer, ConformerEncoder and CTC.

The STFT and the mel filters are torchaudio's, since ESPnet's wrappers of the same operations need librosa.
"""

from typing import Any

import torch
from espnet2.asr.ctc import CTC
from espnet2.asr.encoder.conformer_encoder import ConformerEncoder
from espnet2.asr.specaug.specaug import SpecAug
from espnet2.enh.layers.dnn_beamformer import DNN_Beamformer
from espnet2.layers.utterance_mvn import UtteranceMVN
from torch import Tensor, nn
from torchaudio.transforms import InverseSpectrogram, MelSpectrogram, Spectrogram

MASK_WIDTH = 64
"""One BLSTMP layer of this width has 0.22 M parameters, against 0.37 M in jointnet's front end."""


class PaddedBlstmp(nn.Module):
    """The same layer on padded batches. ESPnet packs them, which is many times slower on a CPU."""

    def __init__(self, packed: nn.Module) -> None:
        super().__init__()
        self.lstm = packed.birnn0
        self.projection = packed.bt0

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, None]:
        return self.projection(self.lstm(features)[0]), lengths, None


class EspnetModel(nn.Module):
    """Its frame rates are jointnet's. Streams are scored in label order, so it pays nothing for PIT."""

    def __init__(self, recognizer: dict[str, Any], vocabulary_size: int) -> None:
        super().__init__()
        width = recognizer["width"]
        self.stft = Spectrogram(512, power=None)
        self.inverse_stft = InverseSpectrogram(512)
        self.beamformer = DNN_Beamformer(257, blayers=1, bunits=MASK_WIDTH, bprojs=MASK_WIDTH, num_spk=2, ref_channel=0)
        self.beamformer.mask.brnn = PaddedBlstmp(self.beamformer.mask.brnn)
        self.mel = MelSpectrogram(n_fft=400, hop_length=160, n_mels=recognizer["mels"])
        self.augment = SpecAug(apply_time_warp=False, freq_mask_width_range=8, time_mask_width_range=8)
        self.normalize = UtteranceMVN()
        self.encoder = ConformerEncoder(
            recognizer["mels"],
            width,
            linear_units=4 * width,
            num_blocks=recognizer["layers"],
            macaron_style=True,
            rel_pos_type="latest",
            cnn_module_kernel=recognizer["kernel"],
            use_flash_attn=False,
        )
        self.ctc = CTC(vocabulary_size, width)

    def forward(self, waveform: Tensor, lengths: Tensor, tokens: Tensor, token_counts: Tensor) -> Tensor:
        """The CTC loss of (batch, mic, sample) for tokens (batch * talker, token)."""
        with torch.autocast(waveform.device.type, enabled=False):  # As in ESPnet's feature extraction.
            beams, _, _ = self.beamformer(self.stft(waveform).permute(0, 3, 1, 2), lengths // 256 + 1)
            streams = self.inverse_stft(torch.stack(beams, 1).flatten(0, 1).mT.cfloat(), waveform.shape[-1])
            features = self.mel(streams).clamp(min=1e-10).log().mT
            frame_counts = lengths.repeat_interleave(len(beams)) // 160 + 1
            features, frame_counts = self.normalize(*self.augment(features, frame_counts))
        encoded, frame_counts, _ = self.encoder(features, frame_counts)
        return self.ctc(encoded, frame_counts, tokens, token_counts)
