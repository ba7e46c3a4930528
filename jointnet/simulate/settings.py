"""The distributions that scenes are sampled from: the `data.scenes` section of a config."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from jointnet.spatial.geometry import MAX_APERTURE_METRES, MAX_MICROPHONES
from jointnet.utils.validation import OneOrMore, Range, Settings, UnitInterval

MAX_TALKERS = 8
MAX_MEETING_SECONDS = 600
ArrayShape = Literal["ring", "centred_ring", "line", "flat", "solid", "scattered"]


class SceneSettings(Settings):
    """Units are metres, seconds, degrees and decibels. Ranges and lists of choices are sampled uniformly."""

    array: str | None = None
    """A preset, a JSON file or a SOFA file. By default, an array is sampled from `mics`, `aperture` and `shapes`."""
    responses: OneOrMore[str] | None = None
    """Measured rooms that replace the simulated ones: SOFA files, or directories of RIRs."""
    mics: Range[Annotated[int, Field(ge=1, le=MAX_MICROPHONES)]] = (4, 8)
    aperture: Range[Annotated[float, Field(ge=0.01, le=MAX_APERTURE_METRES)]] = (0.06, 0.2)
    shapes: OneOrMore[ArrayShape] = ["ring", "centred_ring", "line", "flat", "solid"]
    gain_mismatch: NonNegativeFloat = 1.5
    position_error: NonNegativeFloat = 0.0005

    room_length: Range[PositiveFloat] = (5.0, 9.0)
    room_width: Range[PositiveFloat] = (4.0, 7.0)
    room_height: Range[PositiveFloat] = (2.6, 3.5)
    rt60: Range[Annotated[float, Field(ge=0, le=5)]] = (0.0, 0.6)
    """The default includes anechoic rooms: a localizer trained only on reverberant scenes misses talkers in them."""

    talkers: OneOrMore[Annotated[int, Field(ge=0, le=MAX_TALKERS)]] = [1, 2, 2, 3]
    distance: Range[Annotated[float, Field(ge=0)]] = (1.0, 2.5)
    """The horizontal distance of a talker from the array."""
    height: Range[float] = (-0.1, 0.7)
    """The height of a talker's mouth above the array."""
    min_gap: NonNegativeFloat = 20.0
    """The minimum angular separation between talkers."""
    level: Range[float] = (-2.5, 2.5)
    overlap: Range[UnitInterval] = (1.0, 1.0)
    """The fraction of every other talker's turn that overlaps the longest turn."""
    min_turn: Range[NonNegativeFloat] = (0.0, 0.0)
    """Utterances are concatenated until a turn has at least this duration."""
    meeting: Range[Annotated[float, Field(ge=0, le=MAX_MEETING_SECONDS)]] = (0.0, 0.0)
    """The duration of a conversation. `overlap` is then the fraction of an utterance that the next one overlaps."""
    conversation: Range[Annotated[float, Field(ge=0, le=MAX_MEETING_SECONDS)]] = (0.0, 0.0)
    """The maximum duration of an excerpt from a conversation, with interruptions, short remarks and pauses."""
    speaker_balance: UnitInterval = 0.0
    """In a `conversation`, from 0, where every clip is equally likely, to 1, where every speaker is."""
    walking: UnitInterval = 0.0
    """The probability that a talker walks back and forth."""
    pace: Range[Annotated[float, Field(gt=0, le=3)]] = (0.3, 1.5)
    """The walking speed in metres per second."""
    colouring: Annotated[float, Field(ge=0, le=20)] = 0.0
    """The standard deviation of a smooth random equalizer on each talker and on the point noise."""
    early: NonNegativeFloat = 0.05
    """The duration of the early reflections after the direct path that a target includes."""
    speeds: OneOrMore[Annotated[float, Field(ge=0.5, le=2)]] = [1.0]
    """The speed-perturbation factors."""

    snr: Range[float] = (5.0, 40.0)
    point_share: Range[UnitInterval] = (0.0, 1.0)
    """The fraction of the noise power that comes from the point source; the rest is diffuse."""
    hiss: Range[NonNegativeFloat] = (30.0, 70.0)
    """The ratio of speech to sensor noise."""
    hum: UnitInterval = 0.0
    """The fraction of the scenes that have mains hum."""
    narrowband: UnitInterval = 0.0
    """The fraction of the scenes that have the bandwidth of 8 kHz audio."""

    @model_validator(mode="after")
    def _check_measured_rooms_are_static(self) -> Self:
        if self.responses and self.walking:
            raise ValueError(
                "moving talkers are not supported in measured rooms. Set walking to 0, or unset responses."
            )
        return self
