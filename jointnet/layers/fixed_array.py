"""Input features for networks that take microphone channels directly, and therefore support only one array."""

import torch
from torch import Tensor, nn

from jointnet.spatial import Array, Directions, Geometry, Mixture
from jointnet.spatial.control import shortcut
from jointnet.spatial.numerics import compute_relative_level, normalize_complex, power
from jointnet.utils.errors import UserError

POSITION_TOLERANCE_METRES = 0.002


class FixedArray(nn.Module):
    """Reorders a mixture's channels to the network's order, and rejects another array. Masked channels are zero."""

    positions: Tensor

    def __init__(self, geometry: Geometry | None) -> None:
        super().__init__()
        if geometry is None:
            raise UserError("model.array is required, because this network supports only one fixed array.")
        self.register_buffer("positions", Array.stack([geometry.tensor()]).positions[0], persistent=False)
        self.mic_count = len(self.positions)

    def reorder_channels(self, channels: Tensor, array: Array) -> Tensor:
        """Reorder `channels` (batch, mic, ...) from the order of `array` to that of `positions`."""
        distances = (self.positions[:, None] - array.positions[:, None]).norm(dim=-1)
        matches = (distances < POSITION_TOLERANCE_METRES) & array.channel_mask[:, None]
        if shortcut((matches.any(1) != array.channel_mask).any()):
            raise UserError(
                f"array: the model was trained for one array of {self.mic_count} microphones, listed in its "
                "model.json, and this is another geometry. Use that array, or a model for any array."
            )
        batch_indices = torch.arange(len(channels), device=channels.device)[:, None]
        reordered = channels[batch_indices, matches.int().argmax(-1)]
        return reordered * matches.any(-1).view(*reordered.shape[:2], *[1] * (reordered.ndim - 2))

    def compute_phase_differences(self, mixture: Mixture) -> Tensor:
        """Compute the phase differences to the reference microphone, as unit phasors (batch, mic, freq, frame)."""
        phasors = normalize_complex(mixture.spectrum) * normalize_complex(mixture.reference.spectrum).conj()
        return self.reorder_channels(phasors, mixture.array)

    def compute_features(self, mixture: Mixture, directions: Directions | None = None) -> Tensor:
        """Compute (batch, talker or 1, freq, frame, 2 · mic + 1): cosine and sine per phase difference, and log level.

        With `directions`, every talker's steering delays are compensated, so that its direct path has phase 0.
        """
        phasors = self.compute_phase_differences(mixture)[:, :, None]
        if directions is not None:
            steering = directions.steering(mixture.array, mixture.frequencies).movedim(-1, 1)
            steering = self.reorder_channels(steering, mixture.array)
            phasors = phasors * directions.expand_to_frames(steering.mT, phasors.shape[-1]).conj()
        phase_features = torch.view_as_real(phasors.permute(0, 2, 3, 4, 1).resolve_conj()).flatten(-2)
        level = compute_relative_level(power(mixture.reference.spectrum), mixture.frames)[..., None] / 4 + 1
        return torch.cat([phase_features, level.expand(*phase_features.shape[:-1], 1)], -1)
