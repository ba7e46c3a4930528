from itertools import product

import pytest
import torch
import torch.nn.functional as F

from jointnet.localize.anchor_merging import AnchorMerger
from jointnet.localize.block_affinity import MASS_FLOOR, BlockAffinity
from tests.helpers import SQUARE, build_array

MIC_COUNT = 4
BLOCK_FRAMES = 2
BLOCK_COUNT = 4
BAND_COUNT = 2
BAND_BINS = 3


def sum_over_bin_pairs(unit, weights, enrolment, block, band):
    """Return the similarity and the mass of one block and one channel, from the definition."""
    total = 0
    mass = 0
    frequencies = range(band * BAND_BINS, (band + 1) * BAND_BINS)
    block_frames = range(block * BLOCK_FRAMES, (block + 1) * BLOCK_FRAMES)
    for frequency, frame, other in product(frequencies, block_frames, range(BLOCK_COUNT * BLOCK_FRAMES)):
        if other not in block_frames:
            weight = enrolment[other // BLOCK_FRAMES] * weights[frequency, frame] * weights[frequency, other]
            weight = weight / (BLOCK_FRAMES**2 * BAND_BINS)
            product_power = torch.vdot(unit[:, frequency, frame], unit[:, frequency, other]).abs() ** 2
            total += weight * (product_power - 1 / MIC_COUNT)
            mass += weight
    return float(total / (mass + MASS_FLOOR)), float(mass)


def test_block_affinity_matches_the_double_sum():
    shape = BAND_COUNT * BAND_BINS, BLOCK_COUNT * BLOCK_FRAMES
    unit = F.normalize(torch.randn(MIC_COUNT, *shape, dtype=torch.complex64), dim=0)
    weights = torch.rand(2, *shape)
    enrolment = torch.rand(BLOCK_COUNT)
    affinity = BlockAffinity(unit[None], weights[None], build_array(SQUARE), BLOCK_FRAMES, BAND_COUNT)
    similarity, masses = (values[0, 0] for values in affinity.compare(enrolment[None, None]))
    neighbour_similarity = affinity.compare_neighbours()[0]
    for block, weighting, band in product(range(BLOCK_COUNT), range(2), range(BAND_COUNT)):
        index = block, weighting * BAND_COUNT + band
        expected = sum_over_bin_pairs(unit, weights[weighting], enrolment, block, band)
        assert (float(similarity[index]), float(masses[index])) == pytest.approx(expected, abs=1e-5)
        is_adjacent = (torch.arange(BLOCK_COUNT) - block).abs() == 1
        expected, _ = sum_over_bin_pairs(unit, weights[weighting], is_adjacent, block, band)
        assert float(neighbour_similarity[index]) == pytest.approx(expected, abs=1e-5)


def merge_anchors(talker_of_anchor, confidence):
    """Talkers dominate 30, 10 and 4 disjoint blocks. Return the slots' weights by talker, and which are present."""
    curves = F.one_hot(torch.arange(3).repeat_interleave(torch.tensor([30, 10, 4]))).T.float()
    merger = AnchorMerger(4)
    for parameter in merger.presence[-1].parameters():
        torch.nn.init.zeros_(parameter)
    weights, presence_logit = merger(curves[talker_of_anchor][None], torch.tensor([confidence]))
    return weights[0] @ F.one_hot(torch.tensor(talker_of_anchor), 3).float(), (presence_logit[0] > 0).tolist()


def test_anchor_merger_gives_each_talker_one_slot():
    weights, is_present = merge_anchors([1, 0, 0, 2, 0, 1, 0], [1.0] * 7)
    torch.testing.assert_close(weights[:3], torch.eye(3))
    assert is_present == [True, True, True, False]


@pytest.mark.parametrize(("confidence", "expected_count"), [([1.0, 1.0, 0.1], 1), ([0.0, 0.0, 0.0], 0)])
def test_anchor_merger_ignores_anchors_without_confidence(confidence, expected_count):
    weights, is_present = merge_anchors([0, 0, 1], confidence)
    assert sum(is_present) == expected_count
    torch.testing.assert_close(weights.sum(1), torch.ones(4))
