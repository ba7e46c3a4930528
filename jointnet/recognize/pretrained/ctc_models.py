"""Parakeet CTC and wav2vec 2.0, with their processors' features reimplemented differentiably."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jointnet.io.audio import SAMPLE_RATE
from jointnet.recognize.ctc import Ctc
from jointnet.recognize.interface import Encoded
from jointnet.recognize.pretrained.backend import (
    MIN_INPUT_SAMPLES,
    Backend,
    ExternalCtcVocabulary,
    encode_without_padding,
    pad_to_min_length,
)
from jointnet.spatial.numerics import full_precision, make_length_mask, power


class _CtcBackend(Backend):
    network: Any
    vocabulary: ExternalCtcVocabulary

    def __init__(self, network: Any, extractor: Any, tokenizer: Any) -> None:
        super().__init__()
        self.network = network
        self.feature_extractor = extractor
        self.heads = nn.ModuleDict({"ctc": Ctc()})
        self.vocabulary = ExternalCtcVocabulary(
            [piece or "" for piece in tokenizer.convert_ids_to_tokens(range(network.config.vocab_size))],
            partial(tokenizer.encode, add_special_tokens=False),
            network.config.pad_token_id,
            tokenizer.unk_token_id,
            getattr(tokenizer, "word_delimiter_token", "▁"),
        )


class Parakeet(_CtcBackend):
    filters: Tensor

    def __init__(self, network: Any, extractor: Any, tokenizer: Any) -> None:
        super().__init__(network, extractor, tokenizer)
        self.frame_seconds = extractor.hop_length * network.config.encoder_config.subsampling_factor / SAMPLE_RATE
        self.register_buffer("filters", torch.as_tensor(extractor.mel_filters).float(), persistent=False)

    @property
    def layers(self) -> Sequence[nn.Module]:
        return list(self.network.encoder.layers)

    @full_precision
    def compute_features(self, waveform: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Compute log-mel features (stream, frame, mel), standardized per stream and band, and their frame mask."""
        config = self.feature_extractor
        device = waveform.device
        emphasized = waveform - (config.preemphasis or 0) * F.pad(waveform[:, :-1], (1, 0))
        spectrum = torch.stft(
            emphasized * make_length_mask(lengths, waveform.shape[1], device),
            config.n_fft,
            config.hop_length,
            config.win_length,
            torch.hann_window(config.win_length, periodic=False, device=device),
            pad_mode="constant",
            return_complex=True,
        )
        log_mel = (self.filters @ power(spectrum) + 2**-24).log()
        frame_mask = make_length_mask(lengths // config.hop_length, log_mel.shape[-1], device)[:, None]
        frame_counts = frame_mask.sum(-1, keepdim=True)
        centred = (log_mel - (log_mel * frame_mask).sum(-1, keepdim=True) / frame_counts) * frame_mask
        std = (centred.square().sum(-1, keepdim=True) / (frame_counts - 1) + 1e-10).sqrt()
        return (centred / (std + 1e-5)).mT, frame_mask[:, 0]

    def forward(self, waveform: Tensor, lengths: Tensor) -> Encoded:
        lengths = lengths.clamp(min=MIN_INPUT_SAMPLES)
        logits = self.network(*self.compute_features(pad_to_min_length(waveform), lengths)).logits
        frame_counts = self.network._get_subsampling_output_length(lengths // self.feature_extractor.hop_length).long()
        frame_mask = make_length_mask(frame_counts, logits.shape[1], logits.device)
        return Encoded(self.vocabulary.move_blank_to_front(logits) * frame_mask[..., None], frame_counts)


class Wav2Vec2(_CtcBackend):
    def __init__(self, network: Any, extractor: Any, tokenizer: Any) -> None:
        super().__init__(network, extractor, tokenizer)
        self.frame_seconds = network.config.inputs_to_logits_ratio / SAMPLE_RATE

    @property
    def layers(self) -> Sequence[nn.Module]:
        return list(self.network.wav2vec2.encoder.layers)

    def compute_features(self, waveform: Tensor) -> Tensor:
        """Standardize unpadded `waveform` (stream, sample), if the model's processor does."""
        if not self.feature_extractor.do_normalize:
            return waveform
        return F.layer_norm(waveform, waveform.shape[-1:], eps=1e-7)

    def _compute_logits(self, waveform: Tensor) -> Tensor:
        return self.vocabulary.move_blank_to_front(self.network(self.compute_features(waveform)).logits)

    def forward(self, waveform: Tensor, lengths: Tensor) -> Encoded:
        return encode_without_padding(self._compute_logits, waveform, lengths)
