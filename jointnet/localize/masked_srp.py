"""SRP-PHAT under a learned mask, which equals the sum of mask-weighted GCC-PHAT over all microphone pairs."""

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from jointnet.layers import Localizer, State, register
from jointnet.localize.any_array_networks import BinWeights, select_bins
from jointnet.localize.deflation_decoder import DeflationDecoder
from jointnet.spatial import Directions, Grid, Mixture, Stft
from jointnet.spatial.covariance import SteeredPower, compute_scm, compute_trace
from jointnet.spatial.numerics import normalize_complex


@register("localizer", "masked_srp")
class MaskedSrp(Localizer):
    """Works with any array. The mask is the product of the `BinWeights`, whose context network has width `context`."""

    def __init__(
        self,
        talkers: PositiveInt = 3,
        points: PositiveInt = 72,
        context: NonNegativeInt = 16,
        *,
        stft: Stft | None = None,
    ) -> None:
        super().__init__()
        stft = stft or Stft()
        self.talkers = talkers
        self.point_count = points
        self.bins = select_bins(stft)
        self.mask = BinWeights(len(range(stft.bins)[self.bins]), context)
        self.one_by_one = DeflationDecoder(talkers)

    def forward(self, mixture: Mixture, state: State = None) -> tuple[Directions, State]:
        array = mixture.array
        whitened = mixture.whitened
        grid = Grid.circle(self.point_count, device=mixture.device)
        mask = self.mask(whitened.unit[:, :, self.bins], whitened.energy[:, self.bins], mixture).prod(1)
        phases = normalize_complex(mixture.spectrum[:, :, self.bins])
        steering = array.steering(mixture.frequencies[self.bins], grid.azimuth[None], grid.elevation[None])
        steered_power = SteeredPower(steering.sgn())
        mic_count = array.channel_mask.sum(-1, keepdim=True)
        element_count = mic_count * mask.shape[1] * mixture.frame_mask.sum(-1, keepdim=True)

        def compute_scores(slot: int, residual_weights: Tensor) -> tuple[Tensor, Tensor]:
            scm = compute_scm(phases, mask[:, None] * residual_weights)
            auto_power = compute_trace(scm).flatten(1).sum(-1, keepdim=True)
            cross_power = steered_power(scm)[:, 0, 0] - auto_power
            return cross_power / ((auto_power + 1e-3) * (mic_count - 1).clamp(min=1)), auto_power / element_count

        return self.one_by_one(compute_scores, mixture, grid, self.bins), None
