"""The deep-clustering loss (Hershey et al., 2016), with bins weighted by magnitude (Wang et al., 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.extract.clustering import compute_bin_weights
from jointnet.layers import register
from jointnet.spatial import Signal
from jointnet.spatial.numerics import full_precision, power
from jointnet.train.losses.step import Step, Term


@full_precision
def compute_affinity_error(embeddings: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
    """Σᵢⱼ wᵢwⱼ (vᵢ·vⱼ − yᵢ·yⱼ)² as (batch,), for v, y and w of (batch, ..., bin), without a (bin, bin) matrix."""

    def compute_gram_norm(left: Tensor, right: Tensor) -> Tensor:
        return ((left * weights) @ right.mT).square().sum((1, 2))

    cross_term = compute_gram_norm(classes, embeddings)
    return compute_gram_norm(embeddings, embeddings) - 2 * cross_term + compute_gram_norm(classes, classes)


@register("loss", "clustering")
def compute_clustering_loss(step: Step) -> Term:
    """The affinity error, with one class per talker and one for noise and reverberation."""
    embeddings = step.output.embeddings
    if embeddings is None or step.labels.targets is None:
        return None
    mixture = step.output.mixture
    with torch.no_grad():
        targets = Signal(step.labels.targets, mixture.lengths, mixture.stft).spectrum
        residual = mixture.reference.spectrum - targets.sum(1, keepdim=True)
        source_powers = power(torch.cat([residual, targets], 1)).flatten(2)
        classes = F.one_hot(source_powers.max(1).indices, source_powers.shape[1]).mT.float()
    losses = compute_affinity_error(embeddings.flatten(2), classes, compute_bin_weights(mixture).flatten(2))
    has_targets = step.labels.has_targets.to(losses.device, non_blocking=True)
    return torch.where(has_targets, losses, 0), has_targets.long()
