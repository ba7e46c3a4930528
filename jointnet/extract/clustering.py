"""Masks from an embedding per bin: deep clustering (Hershey et al., 2016) and deep attractors (Chen et al., 2017).

The embedding network has no talker input. Each cluster is initialized from one talker's mask, so the streams are in the
order of the directions. One additional cluster takes the noise.
"""

from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from jointnet.extract.localization_masks import LocalizationMasks
from jointnet.extract.talker_axis import append_noise_class, compress_mask, compute_log_activity
from jointnet.layers import Extractor, State, register
from jointnet.layers.bands import BandNetwork
from jointnet.spatial import Directions, Grid, Mixture, Signal, Stft, Streams
from jointnet.spatial.numerics import compute_relative_level, full_precision, make_safe_denominator, power

POINT_COUNT = 16
SIMILARITY_LOGIT_SCALE = 12.0
FEATURE_COUNT = 6
MASK_FLOOR = 1e-5


@dataclass(frozen=True, eq=False)
class EmbeddingStreams(Streams):
    """Streams with the embeddings that their masks were computed from, for the clustering loss."""

    embeddings: Tensor | None = None
    """(batch, dimension, freq, frame)."""


def compute_bin_weights(mixture: Mixture) -> Tensor:
    """Return (batch, 1, freq, frame): the reference microphone's magnitude, normalized to sum to 1 per example."""
    magnitude = power(mixture.reference.spectrum.detach()).sqrt()
    return magnitude / make_safe_denominator(magnitude.sum((2, 3), keepdim=True))


def _compute_centroids(embeddings: Tensor, weights: Tensor) -> Tensor:
    """Return the means (batch, cluster, dimension) of (batch, dimension, bin) under `weights` (batch, cluster, bin)."""
    return weights @ embeddings.mT / make_safe_denominator(weights.sum(-1, keepdim=True))


@full_precision
def _compute_features(mixture: Mixture) -> Tensor:
    """Return (batch, feature, freq, frame): the first two circular harmonics of each bin's DOA posterior, its expected
    steering similarity, and its level."""
    whitened = mixture.whitened
    grid = Grid.circle(POINT_COUNT, device=mixture.device)
    steering = whitened.steering(grid.azimuth[None, :, None], grid.elevation[None, :, None])
    similarity = whitened.compute_steering_similarity(steering)
    posterior = (SIMILARITY_LOGIT_SCALE * similarity).softmax(1)
    basis = torch.stack([sinusoid(order * grid.azimuth) for order in (1, 2) for sinusoid in (torch.cos, torch.sin)])
    harmonics = 2 * torch.einsum("hp,bpft->bhft", basis, posterior)
    confidence = 4 * (posterior * similarity).sum(1) - 2
    level = compute_relative_level(whitened.energy, mixture.frames) / 4 + 1
    return torch.cat([harmonics, torch.stack([confidence, level], 1)], 1)


class EmbeddingExtractor(Extractor):
    """Embeds each bin, for any array. The initial masks are the previous extractor's, or `localization_masks`."""

    gives_masks = True
    is_steered = True

    def __init__(self, dimension_count: int, width: int, layer_count: int, stft: Stft | None) -> None:
        super().__init__()
        self.network = BandNetwork((stft or Stft()).bins, FEATURE_COUNT, dimension_count, width, layer_count)
        self.direct = nn.Linear(FEATURE_COUNT, dimension_count)

    def compute_embeddings(self, mixture: Mixture) -> Tensor:
        """Return (batch, dimension, freq, frame)."""
        features = _compute_features(mixture)
        conditions = 4 * mixture.array.isotropic_similarity[:, None, None, None] - 1

        def compute_context(frames: slice) -> Tensor:
            outputs = self.network(features[..., frames].split(1, 1), conditions, mixture.frame_mask[:, frames])
            return torch.cat(outputs, 1)

        projection = self.direct(features.movedim(1, -1)).movedim(-1, 1)
        return projection + self.network.compute_in_slices(compute_context, features.shape[-1])

    def assign_clusters(
        self, embeddings: Tensor, assignments: Tensor, bin_weights: Tensor, log_prior: Tensor
    ) -> Tensor:
        """Return soft assignments (batch, cluster, bin), from initial `assignments` and a `log_prior` of that shape.

        `embeddings` is (batch, dimension, bin) and `bin_weights` is (batch, 1, bin).
        """
        raise NotImplementedError

    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        if streams is None or streams.mask_logits is None:
            streams, _ = LocalizationMasks()(mixture, directions)
        input_masks = self.get_mask_logits(streams).sigmoid()
        embeddings = self.compute_embeddings(mixture)
        initial_assignments = torch.cat([input_masks, (1 - input_masks).prod(1, keepdim=True)], 1)
        log_prior = append_noise_class(compute_log_activity(directions, input_masks.shape[-1]))
        assignments = self.assign_clusters(
            embeddings.flatten(2),
            initial_assignments.flatten(2),
            compute_bin_weights(mixture).flatten(2),
            log_prior.expand_as(initial_assignments).flatten(2),
        )
        masks = compress_mask(assignments[:, :-1].view_as(input_masks), MASK_FLOOR)
        signal = Signal((mixture.reference.spectrum * masks)[:, :, None], mixture.lengths, mixture.stft)
        return EmbeddingStreams(signal, torch.logit(masks), embeddings=embeddings), None


@register("extractor", "deep_clustering")
class DeepClustering(EmbeddingExtractor):
    """Clusters unit-norm embeddings by `steps` iterations of soft k-means, with inverse temperature `sharpness`.

    `loss.clustering` trains the embeddings. Soft k-means is differentiable, so any downstream loss trains them too.
    """

    def __init__(
        self,
        dimensions: PositiveInt = 12,
        width: PositiveInt = 32,
        layers: PositiveInt = 3,
        steps: PositiveInt = 2,
        sharpness: PositiveFloat = 5.0,
        *,
        stft: Stft | None = None,
    ) -> None:
        super().__init__(dimensions, width, layers, stft)
        self.iteration_count = steps
        self.sharpness = sharpness

    def compute_embeddings(self, mixture: Mixture) -> Tensor:
        embeddings = super().compute_embeddings(mixture)
        return embeddings * make_safe_denominator(embeddings.square().sum(1, keepdim=True)).rsqrt()

    @full_precision
    def assign_clusters(
        self, embeddings: Tensor, assignments: Tensor, bin_weights: Tensor, log_prior: Tensor
    ) -> Tensor:
        for _ in range(self.iteration_count):
            centroids = _compute_centroids(embeddings, assignments * bin_weights)
            # The negative squared distance, without the term that is equal for all clusters.
            similarity = 2 * centroids @ embeddings - centroids.square().sum(-1, keepdim=True)
            assignments = (self.sharpness * similarity + log_prior).softmax(1)
        return assignments


@register("extractor", "attractors")
class Attractors(EmbeddingExtractor):
    """An attractor is the mean embedding of a talker's bins. The masks are a softmax of inner products with them."""

    def __init__(
        self,
        dimensions: PositiveInt = 12,
        width: PositiveInt = 32,
        layers: PositiveInt = 3,
        *,
        stft: Stft | None = None,
    ) -> None:
        super().__init__(dimensions, width, layers, stft)

    @full_precision
    def assign_clusters(
        self, embeddings: Tensor, assignments: Tensor, bin_weights: Tensor, log_prior: Tensor
    ) -> Tensor:
        return (_compute_centroids(embeddings, assignments * bin_weights) @ embeddings + log_prior).softmax(1)
