"""Excerpts of simulated conversations: turns, interruptions, short remarks, pauses, and everyone at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from numpy.random import Generator

from jointnet.data.clips import Clip

TURN_LOG_SECONDS = 0.8, 0.7
"""The mean and the standard deviation of the logarithm of a turn's duration."""
PAUSE_SECONDS = 0.03, 0.35
GAP_SECONDS = 0.05, 1.5
INTERRUPTION_SECONDS = 0.2, 3.0
INTERRUPTION_PROBABILITY = 0.45
REMARK_PROBABILITY = 0.35
REMARK_CANDIDATE_COUNT = 6
"""A remark is the shortest of this many of the speaker's clips."""
SIMULTANEOUS_PROBABILITY = 0.3
MAX_SIMULTANEOUS_COUNT = 3
MAX_CLIP_DRAWS = 8


@dataclass
class Participant:
    """One speaker of a conversation, and the clips placed so far, each with its start in seconds."""

    available_clips: Sequence[Clip]
    speed: float
    utterances: list[tuple[float, Clip]] = field(default_factory=list)
    end: float = 0.0

    def draw_clip(self, rng: Generator) -> Clip:
        return self.available_clips[int(rng.integers(len(self.available_clips)))]

    def append_clip(self, clip: Clip, start: float) -> None:
        self.utterances.append((start, clip))
        self.end = start + clip.seconds / self.speed

    def take_turn(self, rng: Generator, start: float, seconds: float, deadline: float) -> None:
        """Speak from `start` for about `seconds`, in whole clips that end by `deadline`."""
        start = max(start, self.end)
        for _ in range(MAX_CLIP_DRAWS + round(4 * seconds)):
            clip = self.draw_clip(rng)
            clip_start = max(start, self.end + rng.uniform(*PAUSE_SECONDS))
            if clip_start + clip.seconds / self.speed <= deadline:
                self.append_clip(clip, clip_start)
            if self.end >= start + seconds:
                return

    def make_remark(self, rng: Generator, earliest: float, latest: float, deadline: float) -> None:
        """Say one short clip. It ends after `deadline` only if it is the speaker's first and is longer than that."""
        clip = min((self.draw_clip(rng) for _ in range(REMARK_CANDIDATE_COUNT)), key=lambda clip: clip.seconds)
        latest = min(latest, deadline - clip.seconds / self.speed)
        earliest = max(earliest, self.end)
        if earliest <= latest or not self.utterances:
            self.append_clip(clip, max(0.0, rng.uniform(min(earliest, latest), latest)))


def _take_turns(rng: Generator, participants: list[Participant], seconds: float) -> None:
    def draw_other_index(index: int) -> int:
        return (index + 1 + int(rng.integers(max(1, len(participants) - 1)))) % len(participants)

    start = rng.uniform(0, min(2, seconds / 2)) * (rng.random() < 0.4)
    turn_count = 0
    index = 0
    while start < seconds:
        speaker = participants[index]
        speaker.take_turn(rng, start, rng.lognormal(*TURN_LOG_SECONDS), seconds)
        end = max(speaker.end, start)
        if rng.random() < REMARK_PROBABILITY:
            participants[draw_other_index(index)].make_remark(rng, start, end + 0.3, seconds)
        is_interrupted = len(participants) > 1 and rng.random() < INTERRUPTION_PROBABILITY
        offset = -rng.uniform(*INTERRUPTION_SECONDS) if is_interrupted else rng.uniform(*GAP_SECONDS)
        start = max(start + 0.5, end + offset)
        turn_count += 1
        index = turn_count if turn_count < len(participants) else draw_other_index(index)


def arrange_conversation(rng: Generator, participants: list[Participant], seconds: float) -> None:
    """Place at least one clip of every participant within `seconds`. No participant overlaps themself."""
    if len(participants) <= MAX_SIMULTANEOUS_COUNT and rng.random() < SIMULTANEOUS_PROBABILITY:
        for participant in participants:
            lead, tail = seconds * rng.uniform(0, 0.7, 2) ** 3
            participant.take_turn(rng, lead, seconds - lead - tail, seconds)
    else:
        _take_turns(rng, participants, seconds)
    for participant in participants:
        if not participant.utterances:
            participant.make_remark(rng, 0, seconds, seconds)
