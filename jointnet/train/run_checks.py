"""Checks of a model against its data and its losses, before the first step."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from jointnet.data.batching import TrainingBatches
from jointnet.data.clips import Clip
from jointnet.io.audio_decoder import DamagedAudioError
from jointnet.model import JointModel
from jointnet.simulate.settings import MAX_TALKERS
from jointnet.train.config import Config
from jointnet.train.config_loader import Overrides, stack_configs
from jointnet.train.losses import BUILTIN_TERMS
from jointnet.train.module import JointModule
from jointnet.utils.errors import UserError, format_truncated_list

log = logging.getLogger(__name__)

MAX_PROBED_EXAMPLES = 200
MAX_PROBED_GRADIENTS = 8


def check_labels(model: JointModel, config: Config, clips: Sequence[Clip]) -> None:
    """Check that the model has a slot for every talker, and that the data has DOAs if there is no localizer."""
    recordings = [clip for clip in clips if clip.geometry is not None]
    talker_count = max((len(clip.talkers) for clip in recordings), default=0)
    slot_count = model.localizer.talkers if model.localizer else talker_count
    if slot_count > MAX_TALKERS:  # PIT enumerates all permutations.
        key = "model.localizer.talkers" if model.localizer else "data.train"
        raise UserError(
            f"{key}: {slot_count} talkers in one example, and the limit is {MAX_TALKERS}. Use shorter examples."
        )
    if model.localizer is not None:
        names = [clip.name for clip in recordings if len(clip.talkers) > slot_count]
        is_simulated = len(recordings) < len(clips)
        if names or (is_simulated and max(config.data.scenes.talkers) > slot_count):
            source = format_truncated_list(names) if names else "data.scenes.talkers"
            raise UserError(f"{source}: more talkers than the localizer's {slot_count}. Raise model.localizer.talkers.")
    names = [clip.name for clip in recordings if any(talker.azimuth is None for talker in clip.talkers)]
    if names and model.extractors and model.localizer is None:
        source = format_truncated_list(names)
        raise UserError(f"{source}: no azimuth to extract by. Add that column, or a model.localizer.")
    if model.recognizer and (names := [clip.name for clip in clips if not all(talker.text for talker in clip.talkers)]):
        message = "%d utterances have no text, so they train the front end only: %s"
        log.warning(message, len(names), format_truncated_list(names))


def check_training_overrides(module: JointModule, overrides: Overrides) -> None:
    """Refuse an explicit loss weight or stage setting for a head or a stage that the model lacks."""
    explicit_values = stack_configs([], overrides)
    for stage, settings in (explicit_values.get("stages") or {}).items():
        if any(settings.values()) and not getattr(module.model.description, stage):
            raise UserError(f"stages.{stage}: the model has no {stage}. Remove the option, or add that stage.")
    for name in explicit_values.get("loss") or {}:
        if module.config.loss[name] and name not in module.objective.weights:
            if name in BUILTIN_TERMS:
                raise UserError(f"loss.{name}: the model's localizer estimates no DOA. Remove the option.")
            raise UserError(f"loss.{name}: the model has no {name} head. Remove the option, or add that head.")


def _probe_losses(module: JointModule, batches: TrainingBatches) -> Iterator[dict[str, Tensor]]:
    """Yield the differentiable losses of the first example of each early batch that has any."""
    for index in range(MAX_PROBED_EXAMPLES if module.objective.weights else 0):
        source, plan = batches.plan_batch(index)
        try:
            batch = source.load(plan.examples[:1])
        except DamagedAudioError:  # Training skips and reports it.
            continue
        terms = module.objective(batch.to(module.device))
        if losses := {name: loss.sum() for name, (loss, _) in terms.items() if loss.requires_grad}:
            yield losses


def find_trained_terms(module: JointModule, batches: TrainingBatches, terms: Iterable[str]) -> set[str]:
    """Return those of `terms` that have labels in the data and reach a trainable parameter."""
    candidates = module.objective.weights.keys() & set(terms)
    trained_terms: set[str] = set()
    probes = _probe_losses(module, batches)
    while trained_terms != candidates and (losses := next(probes, None)):
        trained_terms |= candidates & losses.keys()
    return trained_terms


def check_trainable(module: JointModule, batches: TrainingBatches) -> None:
    if not module.get_trainable_parameters():
        raise UserError("model: no stage has weights to train. Add a learned stage, or unfreeze one in 'stages'.")
    if next(_probe_losses(module, batches), None) is None:
        raise UserError(
            f"loss: none of the weighted terms ({', '.join(module.objective.weights) or 'all are 0'}) has labels in "
            "the data and reaches a stage in training. Weight another term, add labels, or unfreeze a stage."
        )


def has_unused_parameters(module: JointModule, batches: TrainingBatches) -> bool:
    """Return whether a trainable parameter may get no gradient for many steps.

    DDP must then search for it: otherwise its gradient is zero instead of None, and weight decay shrinks it.
    """
    if any(0 in knots.values() for knots in module.config.schedule.values()):
        return True
    unused = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for losses in islice(_probe_losses(module, batches), MAX_PROBED_GRADIENTS):
        gradients = torch.autograd.grad(list(losses.values()), unused, allow_unused=True)
        unused = [parameter for parameter, gradient in zip(unused, gradients, strict=True) if gradient is None]
        if not unused:
            return False
    return True
