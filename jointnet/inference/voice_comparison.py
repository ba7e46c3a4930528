"""The calibrated comparison of voice embeddings."""

import torch.nn.functional as F
from torch import Tensor

from jointnet.extract.speaker_calibration import SpeakerCalibration


def compute_voice_log_odds(embeddings: Tensor, seconds: Tensor, calibration: SpeakerCalibration) -> Tensor:
    """Return (voice, voice): the log odds that two of `embeddings` (voice, width) belong to one speaker.

    The cosine is modelled as Gaussian, with a mean that shrinks when `seconds` (voice,) of speech are few.
    """
    embeddings = F.normalize(embeddings)
    reliability = (seconds / (seconds + calibration.half_seconds)).sqrt()
    reliability = reliability[:, None] * reliability
    midpoint = reliability * (calibration.same_cosine + calibration.different_cosine) / 2
    separation = reliability * (calibration.same_cosine - calibration.different_cosine)
    return (embeddings @ embeddings.T - midpoint) * separation / calibration.cosine_deviation**2
