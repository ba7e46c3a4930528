"""Whisper (Radford et al., 2023), with differentiable features and its decoder as an attention head.

Whisper's encoder has a fixed input window of 30 s. A longer stream is split at pauses, and every window is encoded
and decoded independently.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import State
from jointnet.recognize.interface import Encoded, Head, Tokens, pad_tokens
from jointnet.recognize.pretrained.backend import Backend
from jointnet.recognize.tokens import Vocabulary, remove_event_tags
from jointnet.recognize.words import Emission
from jointnet.spatial.covariance import split_into_blocks
from jointnet.spatial.numerics import ceil_divide, full_precision, make_length_mask, power
from jointnet.utils.errors import UserError, suggest_closest_name

FRAME_SAMPLES = 320
"""The hop of the encoder's output frames: 20 ms."""
WINDOW_FRAMES = 1500
MIN_WINDOW_FRAMES = 750
MIN_LAST_WINDOW_FRAMES = 250
"""Whisper hallucinates on a short remainder that is mostly silence."""
PAUSE_FRAMES = 15
"""The duration over which energy is averaged to find a pause: longer than the closure of a stop consonant."""
MAX_TOKENS_PER_FRAME = 0.3
"""Far above any speaking rate. Decoding stops at this limit, since Whisper can repeat a phrase indefinitely."""


def find_window_boundaries(waveform: Tensor) -> list[int]:
    """Split `waveform` (sample,) at energy minima into windows of at most 30 s.

    Returns frame indices from 0 to the frame count. The windows are contiguous and cover every sample.
    """
    frame_count = ceil_divide(len(waveform), FRAME_SAMPLES)
    if frame_count <= WINDOW_FRAMES:
        return [0, frame_count]
    frame_energy = split_into_blocks(waveform.detach().square(), FRAME_SAMPLES).sum(-1)
    smoothed_energy = F.avg_pool1d(frame_energy[None], PAUSE_FRAMES, 1, PAUSE_FRAMES // 2)[0]
    boundaries = [0]
    while frame_count - boundaries[-1] > WINDOW_FRAMES:
        earliest = boundaries[-1] + MIN_WINDOW_FRAMES
        latest = min(boundaries[-1] + WINDOW_FRAMES, frame_count - MIN_LAST_WINDOW_FRAMES)
        boundaries.append(earliest + int(smoothed_energy[earliest : latest + 1].argmin()))
    return [*boundaries, frame_count]


@dataclass(frozen=True, eq=False)
class WindowedEncoded(Encoded):
    """The output for a batch with a stream over 30 s. `features` concatenates `WINDOW_FRAMES` frames per window."""

    boundaries: Sequence[Sequence[int]]
    """Per stream, the result of `find_window_boundaries`."""

    def select(self, streams: Sequence[int]) -> "WindowedEncoded":
        selected = super().select(streams)
        return WindowedEncoded(selected.features, selected.lengths, [self.boundaries[index] for index in streams])


class _WhisperVocabulary(Vocabulary):
    """Byte-level BPE, which covers every character. Text in a single case is converted to sentence case."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str) -> list[int]:
        text = " ".join(remove_event_tags(text).split())
        if text.isupper() or text.islower():
            text = text.capitalize()
        return self._tokenizer.encode(f" {text}", add_special_tokens=False, split_special_tokens=True) if text else []

    def find_missing_characters(self, text: str) -> list[str]:
        return []

    def _detokenize(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(self._detokenize(tokens).split())

    def starts_word(self, token: int) -> bool:
        return self._detokenize([token]).startswith(" ")


class _WhisperHead(Head):
    max_loss_frames = WINDOW_FRAMES  # Without word times, a transcript cannot be split across windows.

    def __init__(self, network: Any, language: str) -> None:
        super().__init__()
        self._network_reference = (network,)  # The tuple prevents a second registration as a submodule.
        config = network.generation_config
        self._end_token = config.eos_token_id
        self._prompt = [config.decoder_start_token_id]
        self._generate_options = {}
        if getattr(config, "is_multilingual", False):
            language_tokens = {name.strip("<|>"): token for name, token in config.lang_to_id.items()}
            if language not in language_tokens:
                hint = suggest_closest_name(language, language_tokens)
                raise UserError(f"model.recognizer.language='{language}' is not a Whisper language code. {hint}")
            self._prompt += [language_tokens[language], config.task_to_id["transcribe"]]
            self._generate_options = {"language": language, "task": "transcribe"}
        self._prompt.append(config.no_timestamps_token_id)
        self._max_tokens = network.config.max_target_positions - len(self._prompt)

    def count_required_frames(self, tokens: Sequence[int]) -> int:
        return 1 if len(tokens) < self._max_tokens else sys.maxsize

    def loss(self, encoded: Encoded, tokens: Tokens) -> Tensor:
        if (frame_count := int(encoded.lengths.max())) > self.max_loss_frames:
            raise UserError(
                "model.recognizer: Whisper's loss is defined for examples of at most 30 s, and one lasts "
                f"{frame_count * FRAME_SAMPLES / SAMPLE_RATE:.1f} s. Set data.max_seconds to at most 30."
            )
        (network,) = self._network_reference
        prompt_length = len(self._prompt)
        features = encoded.features[:, :WINDOW_FRAMES]
        sequences = [[*self._prompt, *sequence, self._end_token] for sequence in tokens]
        padded, lengths = pad_tokens(sequences, features.device)
        logits = network(encoder_outputs=(features,), decoder_input_ids=padded[:, :-1], use_cache=False).logits
        losses = F.cross_entropy(logits[:, prompt_length - 1 :].float().mT, padded[:, prompt_length:], reduction="none")
        return (losses * make_length_mask(lengths - prompt_length, losses.shape[1], losses.device)).sum(1)

    @torch.no_grad()
    def emit(self, encoded: Encoded, state: State = None) -> tuple[list[list[Emission]], State]:
        """Decode greedily. Token times are derived from the decoder's cross-attention."""
        if isinstance(encoded, WindowedEncoded):
            boundaries = encoded.boundaries
        else:
            boundaries = [(0, length) for length in encoded.lengths.tolist()]
        return list(map(self._decode_stream, encoded.features, boundaries)), None

    def _decode_stream(self, features: Tensor, boundaries: Sequence[int]) -> list[Emission]:
        emissions = []
        for (start, end), window in zip(pairwise(boundaries), features.split(WINDOW_FRAMES), strict=False):
            emissions += [
                emission._replace(start=start + emission.start, end=start + emission.end)
                for emission in self._decode_window(window[None], end - start)
            ]
        return emissions

    def _decode_window(self, features: Tensor, frame_count: int) -> list[Emission]:
        (network,) = self._network_reference
        prompt_length = len(self._prompt)
        result = network.generate(
            encoder_outputs=BaseModelOutput(features),
            attention_mask=make_length_mask(torch.tensor([2 * frame_count]), 2 * WINDOW_FRAMES, features.device),
            max_length=prompt_length + min(self._max_tokens, 8 + int(MAX_TOKENS_PER_FRAME * frame_count)),
            return_dict_in_generate=True,
            return_token_timestamps=True,
            output_scores=True,
            force_unique_generate_call=True,
            **self._generate_options,
        )
        tokens = result["sequences"][0, prompt_length:].tolist()
        end_seconds = result["token_timestamps"][0, prompt_length - 1 :]  # From the end of the prompt on.
        end_frames = (end_seconds * (SAMPLE_RATE / FRAME_SAMPLES)).round().long().tolist()
        probabilities = [
            float(logits.reshape(-1).softmax(-1)[token]) for logits, token in zip(result["scores"], tokens, strict=True)
        ]
        emissions = map(Emission, tokens, end_frames, end_frames[1:], probabilities)
        return [emission for emission in emissions if emission.token < self._end_token]


class Whisper(Backend):
    """Its padding frames are not zeroed, because the decoder was trained to attend to the whole 30 s window."""

    network: Any
    filters: Tensor
    frame_seconds = FRAME_SAMPLES / SAMPLE_RATE

    def __init__(self, network: Any, extractor: Any, tokenizer: Any, language: str) -> None:
        super().__init__()
        self.network = network
        self.feature_extractor = extractor
        self.vocabulary = _WhisperVocabulary(tokenizer)
        self.heads = nn.ModuleDict({"attention": _WhisperHead(network, language)})
        self.register_buffer("filters", torch.as_tensor(extractor.mel_filters).float().T, persistent=False)

    @property
    def layers(self) -> Sequence[nn.Module]:
        return list(self.network.model.encoder.layers)

    @full_precision
    def compute_features(self, waveform: Tensor) -> Tensor:
        """Compute log-mel features (stream, mel, frame) of `waveform` (stream, sample), zero-padded to 30 s."""
        config = self.feature_extractor
        padded = F.pad(waveform, (0, config.n_samples - waveform.shape[1]))
        window = torch.hann_window(config.n_fft, device=waveform.device)
        spectrum = torch.stft(padded, config.n_fft, config.hop_length, window=window, return_complex=True)
        log_mel = (self.filters @ power(spectrum[..., :-1])).clamp(min=1e-10).log10()
        return torch.maximum(log_mel, log_mel.amax((1, 2), keepdim=True) - 8) / 4 + 1

    def _encode_window(self, waveform: Tensor) -> Tensor:
        return self.network.model.encoder(self.compute_features(waveform)).last_hidden_state

    def forward(self, waveform: Tensor, lengths: Tensor) -> Encoded:
        frame_counts = ceil_divide(lengths, FRAME_SAMPLES)
        if waveform.shape[1] <= WINDOW_FRAMES * FRAME_SAMPLES:
            return Encoded(self._encode_window(waveform), frame_counts)
        streams = [samples[:length] for samples, length in zip(waveform, lengths.tolist(), strict=True)]
        boundaries = list(map(find_window_boundaries, streams))
        features = []
        for samples, frame_indices in zip(streams, boundaries, strict=True):
            windows = samples.tensor_split([index * FRAME_SAMPLES for index in frame_indices[1:-1]])
            features.append(torch.cat([self._encode_window(window[None])[0] for window in windows]))
        return WindowedEncoded(pad_sequence(features, batch_first=True), frame_counts, boundaries)
