"""Finding grid keys that have no effect, by comparing the configs that the cells would really run."""

import json
from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from jointnet.sweep.grid import Setting
from jointnet.train.config import Config
from jointnet.train.run import PreparedRun
from jointnet.train.run_checks import find_trained_terms
from jointnet.utils.errors import UserError

HINTS = {
    "loss": "The model lacks that term, the data has no labels for it, or it reaches no trainable weight.",
    "schedule": "The model lacks that term, the data has no labels for it, or it reaches no trainable weight.",
    "optimizer": "No stage is trained, or stages.NAME.lr or a stage's maximum learning rate overrides it.",
    "stages": "That stage is absent or frozen, or has no weights.",
    "search": "The model has no recognizer, or the key needs search.lm.",
    "tokens": "The model has no vocabulary of its own, or both values give the same one.",
    "data": "Both values give the same training examples.",
}
DEFAULT_HINT = "Both values give the same training run and the same test."


def find_varied_terms(configs: Sequence[Config]) -> set[str]:
    """The loss terms whose weight or schedule differs among `configs`."""
    return {
        term
        for config in configs
        for term in config.loss.keys() | configs[0].loss.keys()
        if config.loss.get(term, 0) != configs[0].loss.get(term, 0)
        or config.schedule.get(term) != configs[0].schedule.get(term)
    }


def _describe_training_data(run: PreparedRun) -> dict[str, Any]:
    config = run.module.config
    clips = run.data_module.corpus.get_clips("train")
    recording_count = sum(clip.geometry is not None for clip in clips)
    values = config.data.model_dump(mode="json", exclude={"workers", "max_seconds", "test_scenes"})
    if not config.early_stopping:
        del values["valid_count"]
    if recording_count in (0, len(clips)):
        del values["recorded_share"], values["simulated_first"]
    if config.data.scenes.array is not None:
        values["scenes"] |= dict.fromkeys(["mics", "aperture", "shapes"])
    if not config.data.scenes.walking:
        del values["scenes"]["pace"]
    if recording_count == len(clips):
        del values["scenes"], values["curriculum"]
    return values | {"clip_count": len(clips)}  # The effect of data.max_seconds.


def _describe_optimization(run: PreparedRun, varied_terms: set[str]) -> dict[str, Any]:
    module = run.module
    config = module.config
    if not module.get_trainable_parameters():
        return {}
    idle_terms = varied_terms - find_trained_terms(module, run.data_module.training_batches, varied_terms)
    weights = {term: weight for term, weight in module.objective.weights.items() if term not in idle_terms}
    groups = module.configure_optimizers()["optimizer"].param_groups
    return {
        "loss": {term: [weight, config.schedule.get(term)] for term, weight in weights.items()},
        "learning_rates": {group["name"]: group["initial_lr"] for group in groups},
        "optimizer": config.optimizer.model_dump(exclude={"name", "lr"}),
        "data": _describe_training_data(run),
    }


def digest_effective_config(run: PreparedRun, varied_terms: set[str]) -> str:
    """A digest of the settings that can influence the run's test results.

    Of the loss terms, only `varied_terms` are probed for an effect, since that takes forward passes.
    """
    config = run.module.config
    model = run.module.model
    replaced_keys = {"data", "model", "tokens", "stages", "loss", "schedule", "optimizer", "search"}
    values = config.model_dump(mode="json", exclude={*replaced_keys, "tracking", "gradients", "best_checkpoints"})
    for key in ("enable_progress_bar", "log_every_n_steps", "max_time"):
        values["trainer"].pop(key, None)
    if config.average == 1 and not config.early_stopping:
        values["trainer"].pop("val_check_interval", None)
    values |= _describe_optimization(run, varied_terms) | {
        "model": model.description.model_dump(mode="json"),
        "tokens": None if model.tokenizer is None else model.tokenizer.pieces,
        "stages": {stage: settings.init for stage, settings in config.stages},
    }
    if model.recognizer is not None:
        search = config.search
        values["search"] = [search.size, search.word_bonus, search.lm, search.lm and search.lm_weight]
    return sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def check_keys_have_effect(settings: Sequence[Setting], digests: Sequence[str]) -> None:
    """Refuse a key with two values that give equal digests, whatever values the other keys have."""
    for key in settings[0]:
        values = list(dict.fromkeys(setting[key] for setting in settings))
        digests_by_context: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
        for setting, digest in zip(settings, digests, strict=True):
            other_values = tuple(value for other_key, value in setting.items() if other_key != key)
            digests_by_context[other_values][setting[key]] = digest
        complete_contexts = [by_value for by_value in digests_by_context.values() if len(by_value) == len(values)]
        values_by_digests: dict[tuple[str, ...], str] = {}
        for value in values:
            equivalent = values_by_digests.setdefault(tuple(by_value[value] for by_value in complete_contexts), value)
            if equivalent != value:
                hint = HINTS.get(key.partition(".")[0], DEFAULT_HINT)
                raise UserError(f"--grid {key}: changing it from {equivalent} to {value} has no effect. {hint}")
