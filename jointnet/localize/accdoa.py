"""A causal localizer for intermittent and moving talkers, after ACCDOA (Shimada et al., 2021)."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import PositiveInt
from torch import Tensor, nn

from jointnet.io.audio import SAMPLE_RATE
from jointnet.layers import Localizer, State, register
from jointnet.layers.recurrent import CausalLstm, LstmState
from jointnet.localize.any_array_networks import (
    BAND_COUNT,
    WEIGHTING_COUNT,
    CausalBinWeights,
    apply_circular_convolutions,
    select_bins,
)
from jointnet.localize.tracker import TRACK_CONTINUE_LOGIT, Peaks, Tracks, update_tracks
from jointnet.spatial import Directions, Grid, Mixture, Stft
from jointnet.spatial.angles import wrap_angle
from jointnet.spatial.array import MASKED_LOGIT
from jointnet.spatial.control import scan
from jointnet.spatial.covariance import SteeredPower, compute_block_scm, compute_trace
from jointnet.spatial.directions import ACTIVE_LOGIT, MIN_BEAMWIDTH, SectorEstimates
from jointnet.spatial.numerics import ceil_divide, make_length_mask

ELEVATION_RAD = math.radians(15)
MAX_OFFSET_RAD = math.radians(15)
"""The largest angle between a sector's centre and the azimuth that it predicts."""
PEAK_RADIUS_RAD = math.radians(10)
"""A peak is the highest sector within this angle, and its azimuth is the weighted mean of those sectors' azimuths."""
OFF_PEAK_PENALTY = 12.0
"""Subtracted from the logits of a slot's posterior outside `PEAK_RADIUS_RAD`."""
PAUSE_LOGIT = -4.0


class _State(NamedTuple):
    steered_power: SteeredPower
    weights_state: State
    recurrent_state: LstmState | None
    tracks: Tracks
    last_doa: Tensor
    """(batch, talker, 1, 1 + point): each slot's last azimuth, followed by its last logits."""


@register("localizer", "accdoa")
class Accdoa(Localizer):
    """A CRNN for any array. Every `block` frames, each of `points` azimuth sectors predicts an activity and a DOA.

    Its input is the weighted steering similarity of the whitened bins to each sector. Circular convolutions run over
    the sectors, an LSTM shared by all sectors runs over time, and a tracker keeps each talker in one slot.
    """

    def __init__(
        self,
        talkers: PositiveInt = 3,
        points: PositiveInt = 72,
        width: PositiveInt = 32,
        layers: PositiveInt = 3,
        block: PositiveInt = 5,
        *,
        stft: Stft | None = None,
    ) -> None:
        super().__init__()
        stft = stft or Stft()
        self.talkers = talkers
        self.point_count = points
        self.bins = select_bins(stft)
        self.block_frames = block
        self.lookahead = block * stft.hop / SAMPLE_RATE
        self.weights = CausalBinWeights()
        self.encode = nn.Linear(3 * WEIGHTING_COUNT * BAND_COUNT + 1, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 * layers))
        self.convolutions = nn.ModuleList(nn.Linear(3 * width, width) for _ in range(2 * layers))
        self.recurrent = CausalLstm(width, width)
        self.output = nn.Linear(width, 2)

    def _make_initial_state(self, mixture: Mixture, grid: Grid) -> _State:
        steering = mixture.whitened.steering(grid.azimuth[None], grid.elevation[None], self.bins)
        last_doa = grid.azimuth.new_zeros(len(steering), self.talkers, 1, 1 + self.point_count)
        tracks = Tracks.make_empty(len(steering), self.talkers)
        return _State(SteeredPower(steering, BAND_COUNT), None, None, tracks, last_doa)

    def _compute_features(self, mixture: Mixture, state: _State) -> tuple[Tensor, _State]:
        """Return (batch, block, point, feature): per weighting and band, the centred steering similarity, its mean
        over the grid and the log weight; and the array's isotropic similarity."""
        unit_spectrum = mixture.whitened.unit[:, :, self.bins]
        weights, weights_state = self.weights(unit_spectrum, mixture.whitened.energy[:, self.bins], state.weights_state)
        scm = compute_block_scm(unit_spectrum, weights, self.block_frames).flatten(1, 2)
        total_weight = compute_trace(scm).reshape(*scm.shape[:2], BAND_COUNT, -1).sum(-1, keepdim=True)
        similarity = state.steered_power(scm) / (total_weight + 0.3)
        mean_similarity = similarity.mean(-1, keepdim=True)
        log_weight = (total_weight + 0.1).log()
        band_features = torch.broadcast_tensors(5 * (similarity - mean_similarity), 3 * mean_similarity, log_weight / 2)
        features = rearrange(
            torch.stack(band_features, -1),
            "batch (weighting block) band point kind -> batch block point (weighting band kind)",
            weighting=WEIGHTING_COUNT,
        )
        isotropic_similarity = mixture.array.isotropic_similarity[:, None, None, None].expand(*features.shape[:3], 1)
        return torch.cat([features, 4 * isotropic_similarity], -1), state._replace(weights_state=weights_state)

    def _predict_sectors(self, mixture: Mixture, grid: Grid, state: _State) -> tuple[SectorEstimates, _State]:
        features, state = self._compute_features(mixture, state)
        half = len(self.norms) // 2
        hidden = apply_circular_convolutions(self.encode(features), self.norms[:half], self.convolutions[:half])
        sequences = rearrange(hidden, "batch block point width -> (batch point) block width")
        context, recurrent_state = self.recurrent(sequences, state.recurrent_state)
        context = rearrange(context, "(batch point) block width -> batch block point width", point=self.point_count)
        hidden = apply_circular_convolutions(hidden + 2 * context, self.norms[half:], self.convolutions[half:])
        logits, offsets = self.output(hidden).unbind(-1)
        logits = 2 * logits.float() - 4 + mixture.array.log_prior(grid.azimuth)[:, None]
        sectors = SectorEstimates(logits, grid.azimuth + MAX_OFFSET_RAD * offsets.float().tanh())
        return sectors, state._replace(recurrent_state=recurrent_state)

    def _find_peaks(self, sectors: SectorEstimates, frame_counts: Tensor) -> tuple[Peaks, Tensor]:
        """Return the peaks and their sector indices, (batch, block, peak) on the CPU. Padding has no peaks."""
        logits = sectors.logits.detach()
        radius = round(PEAK_RADIUS_RAD / math.tau * self.point_count)
        local_max = F.max_pool1d(F.pad(logits, (radius, radius), "circular"), 2 * radius + 1, 1)
        # A stable sort, since `topk` breaks ties differently on different machines.
        ranked = logits.masked_fill(logits < local_max, MASKED_LOGIT).sort(dim=-1, descending=True, stable=True)
        peak_logits, sector_indices = (column[..., : self.talkers + 1] for column in ranked)
        azimuth = sectors.azimuth.detach().gather(-1, sector_indices).cpu().double()
        block_counts = ceil_divide(frame_counts, self.block_frames)
        block_mask = make_length_mask(block_counts, logits.shape[1], frame_counts.device)
        peak_logits = peak_logits.cpu().double().masked_fill(~block_mask[..., None], -math.inf)
        return Peaks(peak_logits, azimuth), sector_indices.cpu()

    def _track_peaks(self, peaks: Peaks, sector_indices: Tensor, state: _State) -> tuple[Tensor, _State]:
        """Return (3, batch, talker, block) on the CPU, so that one transfer moves it to the device.

        The rows are the assigned sector's index, the 1-based number of the last block that assigned one, and the
        status: active (1), paused (0) or never used (-1).
        """

        def track_block(
            carry: tuple[Tracks, Tensor], block_number: Tensor, *block_peaks: Tensor
        ) -> tuple[tuple[Tracks, Tensor], list[Tensor]]:
            tracks, peak_index = update_tracks(carry[0], Peaks(*block_peaks))
            last_update = torch.where(peak_index < 0, carry[1], block_number)
            return (tracks, last_update), [peak_index, last_update, tracks.silent_block_count]

        initial = state.tracks, torch.zeros_like(state.tracks.silent_block_count, dtype=torch.long)
        block_numbers = torch.arange(1, sector_indices.shape[1] + 1)
        (tracks, _), outputs = scan(track_block, initial, block_numbers, *(field.transpose(0, 1) for field in peaks))
        peak_index, last_update, silent_block_count = (output.permute(1, 2, 0) for output in outputs)
        sector_index = torch.where(peak_index < 0, 0, sector_indices.mT.gather(1, peak_index.clamp(min=0)))
        status = torch.where(silent_block_count == math.inf, -1, (silent_block_count == 0).long())
        return torch.stack([sector_index, last_update, status]), state._replace(tracks=tracks)

    def forward(self, mixture: Mixture, state: State = None) -> tuple[Directions, State]:
        grid = Grid.circle(self.point_count, ELEVATION_RAD, mixture.device)
        sectors, state = self._predict_sectors(mixture, grid, state or self._make_initial_state(mixture, grid))
        assignments, state = self._track_peaks(*self._find_peaks(sectors, mixture.frames), state)
        sector_index, last_update, status = assignments.to(mixture.device)

        centre = grid.azimuth[sector_index][..., None]
        is_off_peak = wrap_angle(grid.azimuth - centre).abs() > PEAK_RADIUS_RAD + 1e-4
        logits = sectors.logits[:, None].expand_as(is_off_peak)
        sector_weights = logits.masked_fill(is_off_peak, -math.inf).softmax(-1)
        azimuth = centre + (sector_weights * wrap_angle(sectors.azimuth[:, None] - centre)).sum(-1, keepdim=True)
        doa = torch.cat([state.last_doa, torch.cat([azimuth, logits - OFF_PEAK_PENALTY * is_off_peak], -1)], 2)
        doa = doa.gather(2, last_update[..., None].expand(-1, -1, -1, doa.shape[-1]))
        peak_logit = logits.gather(-1, sector_index[..., None])[..., 0] - TRACK_CONTINUE_LOGIT
        activity_logit = torch.where(status > 0, peak_logit, torch.where(status < 0, -ACTIVE_LOGIT, PAUSE_LOGIT))
        directions = Directions(
            grid,
            doa[..., 1:].log_softmax(-1),
            torch.remainder(mixture.array.resolve_front_back(doa[..., 0]), math.tau),
            torch.full_like(activity_logit, ELEVATION_RAD),
            activity_logit,
            torch.full_like(activity_logit, MIN_BEAMWIDTH),
            block_frames=self.block_frames,
            sectors=sectors,
        )
        return directions, state._replace(last_doa=doa[:, :, -1:])
