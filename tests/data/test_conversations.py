from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jointnet.data.clips import Clip
from jointnet.data.conversations import Participant, arrange_conversation

CLIP_SECONDS = st.lists(st.floats(0.1, 8), min_size=1, max_size=5)
SPEAKERS = st.lists(st.tuples(CLIP_SECONDS, st.sampled_from([0.9, 1.0, 1.1])), min_size=1, max_size=8)
SEEDS = st.integers(0, 2**31)


def list_spans(speakers, seconds, seed):
    """Return every participant's (start, end) pairs."""
    participants = [
        Participant([Clip("clip", (), 0, duration, [0], None, ()) for duration in durations], speed)
        for durations, speed in speakers
    ]
    arrange_conversation(np.random.default_rng(seed), participants, seconds)
    return [
        [(start, start + clip.seconds / participant.speed) for start, clip in participant.utterances]
        for participant in participants
    ]


@settings(max_examples=200)
@given(SPEAKERS, st.floats(0.5, 30), SEEDS)
def test_conversation_has_every_participant_without_self_overlap(speakers, seconds, seed):
    for spans in list_spans(speakers, seconds, seed):
        assert spans[0][0] >= 0
        assert all(end <= next_start for (_, end), (next_start, _) in pairwise(spans))
        is_one_long_clip = len(spans) == 1 and spans[0][0] == 0
        assert spans[-1][1] <= seconds + 1e-9 or is_one_long_clip


@given(SEEDS)
def test_conversation_is_determined_by_its_seed(seed):
    speakers = [([0.3, 1, 2], 1.0)] * 3
    assert list_spans(speakers, 10, seed) == list_spans(speakers, 10, seed) != list_spans(speakers, 10, seed + 1)
