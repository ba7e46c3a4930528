"""The loss terms on the localizer's output."""

import math

import torch
import torch.nn.functional as F

from jointnet.layers.registry import register
from jointnet.spatial.angles import wrap_angle
from jointnet.spatial.array import MASKED_LOGIT
from jointnet.spatial.control import shortcut
from jointnet.train.losses.doa_targets import DoaTargets, make_gaussian_targets
from jointnet.train.losses.step import Step, Term, sum_masked

SECTOR_STD_RAD = math.radians(5)
SECTOR_ANGLE_WEIGHT = 0.5


@register("loss", "doa")
def compute_doa_loss(step: Step) -> Term:
    """KL divergence of the selected slots' posteriors. If a later pass refined them, the mean of before and after."""
    output = step.output
    if output.candidates is None or output.chosen is None or output.directions is None:
        return None
    if shortcut(~step.labels.has_azimuth.any()):
        return None
    targets = step.doa_targets or DoaTargets(step.labels, output.mixture)
    divergence = targets.compute_divergence(output.chosen)
    if output.directions is not output.chosen:
        divergence = (divergence + targets.compute_divergence(output.directions)) / 2
    return sum_masked(divergence.diagonal(dim1=1, dim2=2), step.doa_mask)


@register("loss", "accdoa")
def compute_accdoa_loss(step: Step) -> Term:
    """Per block: the cross-entropy of each sector's activity, plus its azimuth error near an active talker."""
    candidates = step.output.candidates
    if candidates is None or candidates.sectors is None or not step.labels.has_azimuth.any():
        return None
    mixture = step.output.mixture
    array = mixture.array
    reference = step.labels.make_oracle_directions(mixture, candidates.block_frames)
    distances = array.compute_angular_distance(candidates.grid.azimuth[None, None, None], reference.azimuth[..., None])
    talker_activity = reference.activity[..., None] * (-0.5 * (distances / SECTOR_STD_RAD).square()).exp()
    target_activity, nearest_talker = talker_activity.max(1)
    target_activity = target_activity * array.is_reportable(candidates.grid.azimuth)[:, None]
    target_azimuth = reference.azimuth.mT.gather(-1, nearest_talker)
    errors = array.compute_angular_distance(candidates.sectors.azimuth, target_azimuth) / SECTOR_STD_RAD
    losses = F.binary_cross_entropy_with_logits(candidates.sectors.logits, target_activity, reduction="none")
    losses = losses + SECTOR_ANGLE_WEIGHT * target_activity * errors
    has_azimuth = step.labels.has_azimuth.to(losses.device, non_blocking=True)
    return sum_masked(losses.sum(-1), mixture.frame_mask[:, :: candidates.block_frames] & has_azimuth[:, None])


@register("loss", "emd")
def compute_emd_loss(step: Step) -> Term:
    """Squared earth mover's distance of each posterior from its Gaussian target, on a circle cut opposite the DOA."""
    directions = step.output.directions
    if step.output.candidates is None or directions is None or not step.labels.has_azimuth.any():
        return None
    array = step.output.mixture.array
    azimuth = step.labels.azimuth
    grid = directions.grid
    difference = directions.log_posterior.exp().mean(2) - make_gaussian_targets(grid, azimuth, array)
    order = wrap_angle(grid.azimuth - array.resolve_front_back(azimuth)[..., None]).argsort(-1)
    losses = difference.gather(-1, order).cumsum(-1).square().sum(-1) * (math.tau / len(grid.azimuth))
    return sum_masked(losses, step.doa_mask)


@register("loss", "uniform")
def compute_uniform_loss(step: Step) -> Term:
    """KL divergence of each posterior from the uniform one, which delays collapse in training without DOA labels."""
    directions = step.output.directions
    if step.output.candidates is None or directions is None:
        return None
    point_mask = step.output.mixture.array.is_reportable(directions.grid.azimuth)[:, None]
    point_count = point_mask.sum(-1)
    losses = -(directions.log_posterior.mean(2) * point_mask).sum(-1) / point_count - point_count.log()
    return sum_masked(losses, step.talker_mask)


@register("loss", "choice")
def compute_choice_loss(step: Step) -> Term:
    """A REINFORCE-style term: each selected peak's negative log-probability, weighted by the per-token likelihood.

    The recognizer's gradient can only shift a selected DOA peak. This term also trains which peak is selected.
    """
    directions = step.output.directions
    if step.output.candidates is None or directions is None or step.recognition_loss is None:
        return None
    text_losses, token_counts = step.recognition_loss
    has_text = token_counts > 0
    reward = torch.where(has_text, -text_losses / token_counts.clamp(min=1), MASKED_LOGIT).softmax(0) * has_text.sum()
    peaks = make_gaussian_targets(directions.grid, directions.azimuth.detach(), step.output.mixture.array)
    negative_log_prob = -(peaks * directions.log_posterior).sum(-1).mean(-1)
    return sum_masked(reward[:, None] * negative_log_prob, step.talker_mask & has_text[:, None])


@register("loss", "activity")
def compute_activity_loss(step: Step) -> Term:
    """Cross-entropy of every slot's peak activity against 1 if a talker was assigned to the slot, and otherwise 0."""
    if step.output.candidates is None or step.slots is None:
        return None
    logits = step.output.candidates.max_activity_logit
    targets = torch.zeros_like(logits).scatter_(1, step.slots, step.talker_mask.to(logits.dtype))
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)
    return losses, torch.full_like(losses, logits.shape[1], dtype=torch.long)
