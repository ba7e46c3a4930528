"""The generalized sidelobe canceller, GSC (Griffiths and Jim, 1982)."""

import math
from typing import Annotated

import torch
from einops import rearrange
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from jointnet.extract.beamformers import DelayAndSum
from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import Extractor, State, register
from jointnet.spatial import Directions, Mixture, Streams
from jointnet.spatial.control import scan
from jointnet.spatial.numerics import full_precision, make_safe_denominator, power


def _run_nlms_step(
    filters: Tensor, beam: Tensor, blocked: Tensor, step_size: Tensor, decay: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Return the updated `filters` (mic, batch, talker, freq) and one frame of the error, which is the output."""
    error = beam - (filters * blocked).sum(0)
    return filters * decay + blocked.conj() * (error * step_size), [error]


@register("extractor", "gsc")
class SidelobeCanceller(Extractor):
    """A delay-and-sum beam b minus its linear prediction from u, the microphone signals with the target blocked.

    The filter adapts at every frame by normalized LMS, with step size `step` / (‖u‖² + `caution` · |b|²), and decays
    over `memory` seconds of non-zero input. `caution` limits the cancellation of target speech that leaks into u. If an
    earlier extractor gave masks, the step size is also scaled by 1 − mask.
    """

    is_steered = True
    lookahead = 0.0

    def __init__(
        self,
        step: Annotated[float, Field(gt=0, lt=2)] = 0.1,
        caution: NonNegativeFloat = 1.0,
        memory: PositiveFloat = 4.0,
    ) -> None:
        super().__init__()
        self.step_size = step
        self.regularization = caution
        self.time_constant = memory

    @full_precision
    def forward(
        self, mixture: Mixture, directions: Directions, streams: Streams | None = None, state: State = None
    ) -> tuple[Streams, State]:
        mask_logits = None if streams is None else streams.mask_logits
        beams = DelayAndSum()(mixture, directions)[0].signal.spectrum
        beams = rearrange(beams, "batch talker channel freq frame -> frame channel batch talker freq").contiguous()
        steering = directions.steering(mixture.array, mixture.frequencies)
        steering = rearrange(steering, "batch talker block freq mic -> mic batch talker freq block").contiguous()
        steering = directions.expand_to_frames(steering, len(beams)).movedim(-1, 0)
        observed = rearrange(mixture.spectrum, "batch mic freq frame -> frame mic batch 1 freq").contiguous()
        blocked = observed - steering * beams
        energy = power(blocked).sum(1, keepdim=True) + self.regularization * power(beams)
        step_sizes = self.step_size / make_safe_denominator(energy)
        if mask_logits is not None:
            step_sizes = step_sizes * (-mask_logits).sigmoid().movedim(-1, 0)[:, None]
        decay = torch.where(energy > 0, math.exp(-mixture.stft.hop / SAMPLE_RATE / self.time_constant), 1.0)
        initial_filters = torch.zeros_like(blocked[0]) if state is None else state
        filters, (errors,) = scan(_run_nlms_step, initial_filters, beams, blocked, step_sizes, decay)
        return Streams.mono(errors[:, 0].movedim(0, -1), mixture, mask_logits), filters
