"""Filters, localizer, extractors and recognizer as one differentiable module."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from jointnet.extract.clustering import EmbeddingStreams
from jointnet.layers import Filter, Localizer, Stage, State
from jointnet.layers.registry import build_component
from jointnet.model.description import Description
from jointnet.model.slot_selection import SlotSelector, select_active_slots
from jointnet.recognize import Encoded, Recognizer, Tokenizer
from jointnet.spatial import Array, Directions, Mixture, Signal, Streams
from jointnet.spatial.control import if_else
from jointnet.spatial.ratio_masks import estimate_ratio_masks
from jointnet.utils.errors import UserError

StageStates = dict[str, State]
"""Streaming state by stage key, such as `extractors.0`."""


@dataclass(frozen=True, eq=False)
class Output:
    mixture: Mixture
    """The output of the filters."""
    candidates: Directions | None
    """All of the localizer's slots."""
    chosen: Directions | None
    """The DOAs of the first extraction pass."""
    directions: Directions | None
    """`chosen` after refinement by any later passes."""
    streams: Streams
    """The output of the last extractor, or the reference channel if there are no extractors."""
    encoded: Encoded | None
    """The encoded streams, with (batch, talker) flattened into one axis."""
    first_masks: Tensor | None = None
    """The mask logits of the first extractor that estimates any. The mask loss supervises these."""
    embeddings: Tensor | None = None
    """The time-frequency embeddings of the first clustering extractor."""

    @property
    def has_oracle_directions(self) -> bool:
        """Whether the caller supplied `directions`, which are then an input and must not be scored as an estimate."""
        return self.chosen is not None and self.chosen.is_oracle


class _Extraction(NamedTuple):
    streams: Streams
    first_masks: Tensor | None
    embeddings: Tensor | None


def _run_stage(stage: nn.Module, states: StageStates, key: str, *inputs: Any) -> Any:
    """Call `stage` with `states[key]`, and store its next state there."""
    output, states[key] = stage(*inputs, states.get(key))
    return output


def _repeat_reference_channel(mixture: Mixture, directions: Directions | None) -> Streams:
    talker_count = 1 if directions is None else directions.azimuth.shape[1]
    waveform = mixture.reference.waveform[:, None].expand(-1, talker_count, -1, -1)
    return Streams(Signal(waveform, mixture.lengths, mixture.stft))


def _compute_feedback(mixture: Mixture, directions: Directions, streams: Streams) -> tuple[Tensor, Streams]:
    """Return the next pass's inputs: the speech power (batch, freq, frame), and `streams` with their ratio masks."""
    powers, mask_logits = estimate_ratio_masks(mixture, streams.speech_signal)
    activity = directions.expand_to_frames(directions.activity, powers.shape[-1])[:, :, None]
    return (powers * activity).sum(1).detach(), replace(streams, mask_logits=mask_logits)


class JointModel(nn.Module):
    def __init__(self, description: Description, tokenizer: Tokenizer | None = None) -> None:
        super().__init__()
        description = description.resolved()
        needs_tokenizer = description.requires_context("tokenizer")
        if needs_tokenizer and tokenizer is None:
            raise UserError("model.recognizer: this recognizer needs a tokenizer. Pass one.")
        if description.passes > 1 and not description.extractors:
            raise UserError(f"model.passes={description.passes} requires an extractor. Add one, or set passes to 1.")
        self.description = description
        self.tokenizer = tokenizer if needs_tokenizer else None
        build = partial(build_component, stft=description.stft, tokenizer=tokenizer, array=description.array)
        self.filters = nn.ModuleList(build("filter", spec) for spec in description.filters)
        self.localizer: Localizer | None = build("localizer", description.localizer) if description.localizer else None
        self.extractors = nn.ModuleList(build("extractor", spec) for spec in description.extractors)
        self.recognizer: Recognizer | None = (
            build("recognizer", description.recognizer) if description.recognizer else None
        )

    def serialize_description(self) -> dict[str, Any]:
        """Return the description as JSON data, with a pretrained recognizer pinned to the revision in use."""
        values = self.description.model_dump(mode="json")
        if self.recognizer is not None:
            values["recognizer"] |= self.recognizer.get_pinned_settings()
        return values

    @property
    def lookahead(self) -> float:
        """The total look-ahead of the stages in seconds; infinite for an offline model."""
        if self.description.passes > 1:
            return math.inf
        return sum(module.lookahead for module in self.modules() if isinstance(module, Stage))

    @property
    def oracle_block_frames(self) -> int | None:
        """STFT frames per block of oracle DOAs, or None if the stages take one DOA per utterance."""
        stages = [stage for stage in (self.localizer, *self.extractors) if isinstance(stage, Stage)]
        return min((stage.block_frames for stage in stages if stage.block_frames > 1), default=None)

    @property
    def slot_count(self) -> int:
        """The maximum number of simultaneous talkers that the localizer reports; 1 without a localizer."""
        return 1 if self.localizer is None else self.localizer.talkers

    @property
    def needs_array(self) -> bool:
        return self.localizer is not None or len(self.extractors) > 0

    @property
    def needs_geometry(self) -> bool:
        """Whether any stage of the front end reads the microphone positions."""
        stages = [*self.filters, self.localizer, *self.extractors]
        return any(stage.needs_geometry for stage in stages if isinstance(stage, Stage))

    @property
    def is_blind(self) -> bool:
        """Whether the model finds talkers by their activity, and estimates no DOA."""
        return self.localizer is not None and not self.needs_geometry

    @property
    def needs_turns(self) -> bool:
        """Whether the model requires oracle diarization."""
        return self.localizer is None and any(extractor.needs_turns for extractor in self.extractors)

    @property
    def device(self) -> torch.device:
        return next((parameter.device for parameter in self.parameters()), torch.device("cpu"))

    def mixture(self, waveform: Tensor, array: Array, lengths: Tensor | None = None) -> Mixture:
        """Wrap `waveform` (batch, mic, sample) at 16 kHz as this model's input."""
        array = array if self.needs_geometry else array.without_geometry()
        return Mixture(waveform, array, lengths, self.description.stft)

    def forward(
        self,
        mixture: Mixture,
        state: State = None,
        *,
        choose: SlotSelector = select_active_slots,
        recognize: bool = True,
    ) -> tuple[Output, State]:
        """Run all stages. `choose` maps the localizer's slots to the DOAs to extract, or supplies oracle DOAs."""
        states = dict(state or {})
        filtered = self._apply_filters(mixture, states)
        candidates = None if self.localizer is None else _run_stage(self.localizer, states, "localizer", filtered)
        chosen = choose(candidates)
        if self.extractors and chosen is None:
            raise UserError("model.localizer: extractors need directions. Add a localizer, or supply the directions.")
        streams, first_masks, embeddings = self._extract_streams(filtered, chosen, states, "extractors")
        directions = chosen
        for pass_index in range(1, self.description.passes):
            assert directions is not None
            directions, streams = self._refine_directions(filtered, directions, streams)
            speech_power, streams = _compute_feedback(filtered, directions, streams)
            filtered = self._refine_filters(mixture, speech_power)
            streams = self._extract_streams(filtered, directions, states, f"pass{pass_index}", streams).streams
        encoded = self._encode_streams(filtered, streams, states) if recognize else None
        return Output(filtered, candidates, chosen, directions, streams, encoded, first_masks, embeddings), states

    def _apply_filters(self, mixture: Mixture, states: StageStates) -> Mixture:
        for index, stage in enumerate(self.filters):
            mixture = _run_stage(stage, states, f"filters.{index}", mixture)
        return mixture

    def _refine_filters(self, mixture: Mixture, speech_power: Tensor) -> Mixture:
        for stage in self.filters:
            mixture = cast(Filter, stage).refine(mixture, speech_power)
        return mixture

    def _extract_streams(
        self,
        mixture: Mixture,
        directions: Directions | None,
        states: StageStates,
        key_prefix: str,
        streams: Streams | None = None,
    ) -> _Extraction:
        """Run the extractor chain. If `streams` is given, it replaces the output of the first extractor."""
        first_masks = None
        embeddings = None
        for index in range(0 if streams is None else 1, len(self.extractors)):
            streams = _run_stage(self.extractors[index], states, f"{key_prefix}.{index}", mixture, directions, streams)
            assert streams is not None
            if first_masks is None:
                first_masks = streams.mask_logits
            if embeddings is None and isinstance(streams, EmbeddingStreams):
                embeddings = streams.embeddings
        if streams is None:
            streams = _repeat_reference_channel(mixture, directions)
        return _Extraction(streams, first_masks, embeddings)

    def _refine_directions(
        self, mixture: Mixture, directions: Directions, streams: Streams
    ) -> tuple[Directions, Streams]:
        """Refine estimated DOAs from their streams, and extract again if that drops a false source.

        A dropped stream held part of the other talkers' speech. The test for it synchronizes with the host, but only
        if the talkers were counted (`detection_logit` is set), which is never the case in training.
        """
        if self.localizer is None or directions.is_oracle:
            return directions, streams
        refined = self.localizer.refine(mixture, directions, streams.speech_signal)
        if directions.detection_logit is None:
            return refined, streams
        spectrum = if_else(
            (directions.max_activity_logit != refined.max_activity_logit).any(),
            lambda: self._extract_streams(mixture, refined, {}, "extractors").streams.signal.spectrum,
            lambda: streams.signal.spectrum,
        )
        return refined, Streams(Signal(spectrum, mixture.lengths, mixture.stft))

    def _encode_streams(self, mixture: Mixture, streams: Streams, states: StageStates) -> Encoded | None:
        if self.recognizer is None:
            return None
        waveform = streams.waveform
        lengths = mixture.lengths.repeat_interleave(waveform.shape[1])
        signal = Signal(waveform.flatten(0, 1), lengths, mixture.stft, mixture.max_length)
        return _run_stage(self.recognizer, states, "recognizer", signal)
