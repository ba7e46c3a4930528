"""Evidence in the separated streams that a detected source is not a talker.

Each term is in log odds, to be subtracted from the localizer's detection logit. The constants were chosen on
validation scenes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.spatial.numerics import compute_mean_energy, make_safe_denominator

ECHO_CORRELATION_THRESHOLD = 0.25
ECHO_PENALTY_SLOPE = 12.0
LEAKAGE_THRESHOLD_DB = -11.0
LEAKAGE_PENALTY_PER_DB = 1.5
MAX_LEAKAGE_PENALTY = 4.5
"""The limit keeps a confidently detected talker who speaks only briefly."""
NOISE_LOGIT_THRESHOLD = 2.0
NOISE_PENALTY_SLOPE = 2.0


def compute_false_source_penalty(stream_powers: Tensor, frame_mask: Tensor, refined_activity_logit: Tensor) -> Tensor:
    """Return the sum (batch, talker) of three penalties, for sources in descending order of detection logit.

    - Echo: the stream's compressed spectrogram correlates with an earlier stream's.
    - Leakage: its mean power is low. `stream_powers` (batch, talker, freq, frame) is relative to the mixture's mean.
    - Noise: `refined_activity_logit` (batch, talker), from localizing under the stream's ratio mask, is low.
    """
    bin_mask = frame_mask[:, None, None]
    compressed = stream_powers.sqrt().sqrt()
    envelope = ((compressed - compressed.sum(-1, keepdim=True) / bin_mask.sum(-1, keepdim=True)) * bin_mask).flatten(2)
    envelope = envelope * make_safe_denominator(envelope.square().sum(-1, keepdim=True)).rsqrt()
    max_correlation = (envelope[:, :, None] * envelope[:, None]).sum(-1).tril(-1).amax(-1)
    level_db = 10 * torch.log10(compute_mean_energy(stream_powers, frame_mask.sum(-1))[..., 0, 0] + 1e-10)
    return (
        ECHO_PENALTY_SLOPE * F.relu(max_correlation - ECHO_CORRELATION_THRESHOLD)
        + (LEAKAGE_PENALTY_PER_DB * (LEAKAGE_THRESHOLD_DB - level_db)).clamp(0, MAX_LEAKAGE_PENALTY)
        + NOISE_PENALTY_SLOPE * F.relu(NOISE_LOGIT_THRESHOLD - refined_activity_logit)
    )
