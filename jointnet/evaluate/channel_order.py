"""How well the time differences of arrival (TDOAs) between channels fit a geometry, under any order of the channels."""

from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from jointnet.io.audio import SAMPLE_RATE
from jointnet.spatial import Stft
from jointnet.spatial.angles import compute_unit_vector
from jointnet.spatial.array import SPEED_OF_SOUND
from jointnet.spatial.covariance import compute_block_scm
from jointnet.spatial.numerics import make_safe_denominator, power

STFT = Stft(size=512, hop=128)
BAND_HZ = (800, 6000)
BLOCK_FRAME_COUNT = 16
MAX_BLOCK_COUNT = 24
LAGS_PER_SAMPLE = 8
ELEVATIONS_DEGREES = (-60, -30, 0, 20, 40, 60, 80)
RESTART_COUNT = 12
SCORE_TIE_TOLERANCE = 0.02


def select_coherent_blocks(waveform: Tensor) -> tuple[Tensor, Tensor]:
    """The most coherent blocks of (mic, sample): their onset-weighted PHAT SCMs, and their coherence scores.

    The shapes are (block, freq, mic, mic) and (block,).
    """
    spectrum = STFT.analyze(waveform)[:, STFT.band(*BAND_HZ)]
    energy = power(spectrum).mean(0)
    onset_weights = (1 - 2 * energy.roll(2, -1) / make_safe_denominator(energy)).clamp(min=0)
    onset_weights = onset_weights * (energy > energy.median(-1, True).values)
    scms = compute_block_scm(spectrum.sgn()[None], onset_weights[None, None], BLOCK_FRAME_COUNT)[0, 0]
    coherence_scores, block_indices = power(scms).triu(1).sum((1, 2, 3)).topk(min(MAX_BLOCK_COUNT, len(scms)))
    return scms[block_indices], coherence_scores


class ChannelOrderScorer:
    """Compares the GCC-PHAT of each channel pair in a few blocks with a geometry's TDOAs for all DOAs."""

    def __init__(self, scms: Tensor, positions: Tensor) -> None:
        """`scms` is (block, freq, mic, mic) over `BAND_HZ`, and `positions` is (mic, 3) in metres."""
        self._mic_count = len(positions)
        self._pairs = np.array(list(combinations(range(self._mic_count), 2))).T
        first_mics, second_mics = self._pairs
        lag_count = STFT.size * LAGS_PER_SAMPLE
        cross_spectra = torch.nn.functional.pad(scms.movedim(1, -1), (STFT.band(*BAND_HZ).start, 0))
        self._correlations = torch.fft.irfft(cross_spectra, lag_count).movedim(0, -1).contiguous().numpy()
        doas = torch.cartesian_prod(torch.tensor(ELEVATIONS_DEGREES), torch.arange(0, 360, 4)).deg2rad()
        elevation, azimuth = doas.T
        path_differences = (positions.float() @ compute_unit_vector(azimuth, elevation).T).numpy()
        advances = path_differences * (LAGS_PER_SAMPLE * SAMPLE_RATE / SPEED_OF_SOUND)
        self._expected_lags = (advances[second_mics] - advances[first_mics]).round().astype(int)
        self._peak_sum = max(float(self._correlations[first_mics, second_mics].max(1).sum()), 1e-12)
        total_weight = max(float(scms[..., 0, 0].real.sum()), 1e-12)
        self.coherence = self._peak_sum * lag_count / 2 / total_weight / len(first_mics)
        """From about 0 for uncorrelated channels to 1 for a single anechoic source."""

    def score_order(self, order: np.ndarray) -> float:
        """The fraction of the GCC-PHAT peaks that one DOA per block explains, with mic m on channel `order[m]`."""
        first_channels, second_channels = order[self._pairs][..., None]
        steered_response = self._correlations[first_channels, second_channels, self._expected_lags].sum(0)
        return float(steered_response.max(0).sum()) / self._peak_sum

    def _optimize_by_swaps(self, order: np.ndarray) -> tuple[float, np.ndarray]:
        best_score = self.score_order(order)
        has_improved = True
        while has_improved:
            has_improved = False
            for pair in self._pairs.T:
                candidate = order.copy()
                candidate[pair] = order[pair[::-1]]
                if (score := self.score_order(candidate)) > best_score + 1e-6:
                    best_score = score
                    order = candidate
                    has_improved = True
        return best_score, order

    def find_best_order(self) -> tuple[float, list[int]]:
        """Hill climbing with random restarts. The array's symmetries cause ties, which the least changed order wins."""
        identity = np.arange(self._mic_count)
        rng = np.random.default_rng(0)
        initial_orders = [identity, *(rng.permutation(identity) for _ in range(RESTART_COUNT))]
        optima = [self._optimize_by_swaps(order) for order in initial_orders]
        min_score = max(score for score, _ in optima) - SCORE_TIE_TOLERANCE
        ties = [(score, order) for score, order in optima if score >= min_score]
        score, order = max(ties, key=lambda tie: (tie[1] == identity).sum())
        return score, order.tolist()
