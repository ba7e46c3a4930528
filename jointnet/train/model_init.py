"""The initial model of a run: new stages, and stages loaded from source models."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from jointnet.bundle import load_bundle
from jointnet.data.clips import Clip
from jointnet.model import Description, JointModel
from jointnet.model.description import STAGES
from jointnet.recognize import Tokenizer, Vocabulary
from jointnet.train.config import Config, TokenSettings
from jointnet.train.config_loader import Overrides, stack_configs
from jointnet.utils.errors import UserError, format_truncated_list

log = logging.getLogger(__name__)

TRAINING_ONLY_SETTINGS = ("dropout", "augment", "checkpointing")
"""A loaded stage takes these from the config, because they do not change the meaning of its weights."""


def _load_source_models(config: Config) -> dict[str, JointModel]:
    """Return the model that each loaded stage comes from.

    A stage of `init` that has no stored weights, such as WPE or a frozen pretrained recognizer, is not loaded if the
    config has that stage.
    """
    load_model = cache(lambda name: load_bundle(name, [config.model]))
    sources: dict[str, JointModel] = {}
    for stage in STAGES:
        stage_init = getattr(config.stages, stage).init
        if not (name := stage_init or config.init):
            continue
        source = load_model(name)
        if not getattr(source.description, stage):
            if stage_init:
                raise UserError(f"stages.{stage}.init: {stage_init} has no {stage}. Name a model with that stage.")
        elif stage_init or not getattr(config.model, stage) or getattr(source, stage).state_dict():
            sources[stage] = source
    return sources


def _merge_descriptions(requested: Description, sources: dict[str, JointModel]) -> Description:
    values: dict[str, Any] = {}
    for stage, source in sources.items():
        spec = getattr(requested, stage)
        values[stage] = getattr(source.description, stage)
        if isinstance(spec, dict) and spec["name"] == values[stage]["name"]:
            values[stage] = values[stage] | {name: spec[name] for name in TRAINING_ONLY_SETTINGS if name in spec}
        if Description(**{stage: values[stage]}).requires_context("array"):
            values["array"] = source.description.array
    if "extractors" in sources and "passes" not in requested.model_fields_set:
        values["passes"] = sources["extractors"].description.passes
    stfts = {source.description.stft for stage, source in sources.items() if stage != "recognizer"}
    if len(stfts) > 1:
        raise UserError("stages: the loaded front-end stages have different STFTs. Load them from one run.")
    if stfts:
        values["stft"] = stfts.pop()
    return requested.model_copy(update=values)


def resolve_model_description(config: Config) -> Description:
    """Return the description of the model that a resolved config trains, with the settings of its loaded stages."""
    return _merge_descriptions(config.model, _load_source_models(config))


def _find_conflicts(key: str, written: Any, requested: Any, effective: Any) -> Iterator[tuple[str, Any]]:
    """Yield (key, effective value) for each setting in `written`, a partial description, that does not take effect.

    `requested` is the config's value for `key`, with types converted and defaults filled in.
    """
    if isinstance(requested, list) and isinstance(effective, list):
        if isinstance(written, list) and len(requested) != len(effective):
            yield key, [item["name"] if isinstance(item, dict) else item for item in effective]
            return
        if isinstance(written, list | dict):
            written = dict(enumerate(written)) if isinstance(written, list) else written
            written = {int(index): item for index, item in written.items()}
            requested = dict(enumerate(requested))
            effective = dict(enumerate(effective))
    if isinstance(written, str) and isinstance(requested, dict) and "name" in requested:
        written = {"name": written}
    if isinstance(written, dict) and isinstance(requested, dict) and isinstance(effective, dict):
        if requested.get("name") != effective.get("name"):
            yield key, effective.get("name")
        for name, value in written.items():
            yield from _find_conflicts(f"{key}.{name}", value, requested.get(name), effective.get(name))
    elif requested != effective:
        yield key, effective.get("name", effective) if isinstance(effective, dict) else effective


def check_model_overrides(config: Config, overrides: Overrides, effective: Description | None = None) -> None:
    """Refuse a `model.*` override that a loaded stage would discard. `effective` saves loading the source models."""
    for override in overrides:
        if (written := stack_configs([], [override]).get("model")) is None:
            continue
        effective = effective or resolve_model_description(config)
        descriptions = [description.model_dump(mode="json") for description in (config.model, effective)]
        if conflict := next(_find_conflicts("model", written, *descriptions), None):
            raise UserError(
                f"--{override[0]}={override[1]}: cannot take effect, because the model loaded by init has "
                f"{conflict[0]}={conflict[1]}. Remove the option, or load only the other stages with stages.NAME.init."
            )


def _list_texts(clips: Sequence[Clip]) -> list[tuple[str, str]]:
    return [(clip.name, talker.text) for clip in clips for talker in clip.talkers if talker.text]


def _check_vocabulary_coverage(vocabulary: Vocabulary, clips: Sequence[Clip], hint: str) -> None:
    texts = _list_texts(clips)
    if missing := vocabulary.find_missing_characters(" ".join(text for _, text in texts)):
        clip_name = next(name for name, text in texts if vocabulary.find_missing_characters(text))
        characters = format_truncated_list(list(map(repr, missing)), 12)
        raise UserError(
            f"data.train: the loaded recognizer has no tokens for {characters}, first used in {clip_name}. "
            f"Rewrite the text, or {hint}."
        )


def _select_tokenizer(settings: TokenSettings | None, stored: Tokenizer | None, clips: Sequence[Clip]) -> Tokenizer:
    if stored is not None and settings is None:
        _check_vocabulary_coverage(stored, clips, "set tokens.kind to learn a new vocabulary")
        return stored
    settings = settings or TokenSettings()
    trained = Tokenizer.train((text for _, text in _list_texts(clips)), settings.kind, settings.size)
    return stored if stored is not None and stored.pieces == trained.pieces else trained


def _log_sources(config: Config, model: JointModel, sources: dict[str, JointModel]) -> None:
    for stage in STAGES:
        settings = getattr(config.stages, stage)
        if stage in sources:
            log.info("Loading the %s from %s", stage, settings.init or config.init)
        elif settings.frozen and getattr(model, stage) is not None and getattr(model, stage).state_dict():
            log.warning("stages.%s is frozen but not loaded from a model, so it keeps its initial weights", stage)
    for key in [*sources, *config.model.model_fields_set & {"stft"}]:
        requested = getattr(config.model, key)
        effective = getattr(model.description, key)
        if requested and requested != effective:
            log.warning("model.%s differs from the loaded model's, which is kept: %s", key, effective)


def build_model(config: Config, clips: Sequence[Clip], overrides: Overrides = ()) -> JointModel:
    """Build the initial model. A loaded stage keeps its stored settings, and a new vocabulary resets the heads."""
    sources = _load_source_models(config)
    description = _merge_descriptions(config.model, sources)
    check_model_overrides(config, overrides, description)
    stored_tokenizer = sources["recognizer"].tokenizer if "recognizer" in sources else None
    tokenizer = (
        _select_tokenizer(config.tokens, stored_tokenizer, clips) if description.requires_context("tokenizer") else None
    )
    model = JointModel(description, tokenizer)
    if model.recognizer is not None and tokenizer is None and _list_texts(clips):
        _check_vocabulary_coverage(model.recognizer.tokenizer, clips, "choose a recognizer for that language")
    _log_sources(config, model, sources)
    for stage, source in sources.items():
        weights = getattr(source, stage).state_dict()
        if stage == "recognizer" and tokenizer is not stored_tokenizer:
            weights = {name: weight for name, weight in weights.items() if not name.startswith("heads.")}
            log.warning("The vocabulary is new: loading the recognizer's encoder, and resetting its heads")
        getattr(model, stage).load_state_dict(getattr(model, stage).state_dict() | weights)
    return model
