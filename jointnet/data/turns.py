"""Sampling the utterances of a simulated scene, and their timing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from jointnet.data.clips import Clip
from jointnet.data.conversations import Participant, arrange_conversation
from jointnet.simulate import SceneSettings

LEAD_IN_SECONDS = 0.0, 0.1
PAUSE_SECONDS = 0.02, 0.15
"""The range of the silence between two utterances of one turn."""
GAP_SECONDS = 0.1, 1.0
"""The range of the silence between two utterances of a meeting that do not overlap."""


@dataclass(frozen=True)
class Turn:
    """One talker's speech in a scene: clips of one speaker, each at its offset in seconds from `onset`."""

    clips: list[Clip]
    offsets: list[float]
    speed: float
    onset: float = 0.0

    @property
    def seconds(self) -> float:
        return self.offsets[-1] + self.clips[-1].seconds / self.speed

    @property
    def spans(self) -> list[tuple[float, float]]:
        """Each clip's start and end in the scene, in seconds."""
        starts = [self.onset + offset for offset in self.offsets]
        return [(start, start + clip.seconds / self.speed) for clip, start in zip(self.clips, starts, strict=True)]

    @property
    def text(self) -> str | None:
        texts = [clip.talkers[0].text for clip in self.clips]
        return " ".join(filter(None, texts)) if all(texts) else None


class TurnSampler:
    """Draws turns of different speakers from mono clips."""

    def __init__(self, clips: Sequence[Clip]) -> None:
        self.clips = clips
        self.clips_by_speaker = defaultdict(list)
        for clip in clips:
            self.clips_by_speaker[clip.talkers[0].speaker].append(clip)
        self._speaker_clips = list(self.clips_by_speaker.values())
        self._clip_counts = np.array([len(speaker_clips) for speaker_clips in self._speaker_clips])

    def _draw_conversation(self, rng: Generator, talker_count: int, settings: SceneSettings) -> list[Turn]:
        weights = self._clip_counts ** (1 - settings.speaker_balance)
        speakers = rng.choice(len(weights), talker_count, replace=False, p=weights / weights.sum())
        participants = [
            Participant(self._speaker_clips[speaker], settings.speeds[rng.integers(len(settings.speeds))])
            for speaker in speakers
        ]
        arrange_conversation(rng, participants, rng.uniform(*settings.conversation))
        turns = []
        for participant in participants:
            starts, clips = zip(*participant.utterances, strict=True)
            turns.append(Turn(list(clips), [start - starts[0] for start in starts], participant.speed, starts[0]))
        return turns

    def _draw_same_speaker(self, rng: Generator, clip: Clip) -> Clip:
        speaker_clips = self.clips_by_speaker[clip.talkers[0].speaker]
        return speaker_clips[rng.integers(len(speaker_clips))]

    def _draw_turn(self, rng: Generator, first_clip: Clip, settings: SceneSettings) -> Turn:
        turn = Turn([first_clip], [0.0], settings.speeds[rng.integers(len(settings.speeds))])
        min_seconds = rng.uniform(*settings.min_turn)
        while turn.seconds < min_seconds:
            turn.offsets.append(turn.seconds + rng.uniform(*PAUSE_SECONDS))
            turn.clips.append(self._draw_same_speaker(rng, first_clip))
        return turn

    def _draw_meeting(self, rng: Generator, templates: list[Turn], settings: SceneSettings) -> list[Turn]:
        """A conversation among the speakers of `templates`, at their speeds, with at most two active at a time.

        Every talker speaks once in order, and after that any talker but the previous one.
        """
        turns = [Turn([], [], template.speed) for template in templates]
        talker_count = len(turns)
        min_seconds = rng.uniform(*settings.meeting)
        start = rng.uniform(*LEAD_IN_SECONDS)
        latest_end = 0.0
        talker = -1
        utterance_count = 0
        while utterance_count < talker_count or latest_end < min_seconds:
            if utterance_count < talker_count:
                talker = utterance_count
            else:
                talker = (talker + 1 + int(rng.integers(max(1, talker_count - 1)))) % talker_count
            clip = self._draw_same_speaker(rng, templates[talker].clips[0])
            turns[talker].clips.append(clip)
            turns[talker].offsets.append(start)
            utterance_count += 1
            seconds = clip.seconds / turns[talker].speed
            overlap_fraction = rng.uniform(*settings.overlap)
            second_latest_end, latest_end = sorted([latest_end, start + seconds])
            if talker_count > 1 and overlap_fraction and latest_end == start + seconds:
                start = max(second_latest_end, latest_end - overlap_fraction * seconds)
            else:
                start = latest_end + rng.uniform(*GAP_SECONDS)
        return [
            replace(turn, onset=turn.offsets[0], offsets=[offset - turn.offsets[0] for offset in turn.offsets])
            for turn in turns
        ]

    def draw(self, rng: Generator, talker_count: int, settings: SceneSettings) -> list[Turn]:
        """One turn per talker, placed so that `settings.overlap` of each lies within the longest."""
        if settings.conversation[1]:
            return self._draw_conversation(rng, talker_count, settings)
        first_clips: dict[str, Clip] = {}
        while len(first_clips) < talker_count:
            clip = self.clips[int(rng.integers(len(self.clips)))]
            first_clips.setdefault(clip.talkers[0].speaker, clip)
        turns = [self._draw_turn(rng, clip, settings) for clip in first_clips.values()]
        if settings.meeting[1]:
            return self._draw_meeting(rng, turns, settings)
        longest_turn = max(turns, key=lambda turn: turn.seconds)
        onsets = []
        for turn in turns:
            length_difference = longest_turn.seconds - turn.seconds
            outside_seconds = (1 - rng.uniform(*settings.overlap)) * turn.seconds
            if turn is longest_turn or outside_seconds == 0:
                onsets.append(rng.uniform(0, length_difference))
            else:
                onsets.append(length_difference + outside_seconds if rng.random() < 0.5 else -outside_seconds)
        shift = rng.uniform(*LEAD_IN_SECONDS) - min(onsets)
        return [replace(turn, onset=onset + shift) for turn, onset in zip(turns, onsets, strict=True)]
