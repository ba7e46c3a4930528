"""How a speaker encoder's embeddings and the spatial signatures are weighed in diarization."""

from pydantic import PositiveFloat

from jointnet.utils.validation import Settings, UnitInterval


class SpeakerCalibration(Settings):
    """The parameters of the log odds that two groups of streams are one speaker. A recipe fits them."""

    half_seconds: PositiveFloat = 2.0
    """With this much speech, half of an embedding's variance is noise."""
    same_cosine: float = 0.8
    different_cosine: float = 0.1
    """The expected cosines between noise-free embeddings of one speaker, and of two."""
    cosine_deviation: PositiveFloat = 0.15
    spatial_midpoint: float = 0.35
    spatial_width: PositiveFloat = 0.12
    spatial_nats: PositiveFloat = 4.0
    """The similarity of signatures at which position says nothing, the scale of its effect, and its limit."""
    continuity_nats: PositiveFloat = 8.0
    """For streams of adjacent chunks that carry the same signal where the chunks overlap."""
    conflict_nats: PositiveFloat = 8.0
    """Against groups that are separate streams of the same chunks."""
    prior_nats: float = 0.0
    min_speech_probability: UnitInterval = 0.4
    """A source with less, by Silero VAD, is a noise and not a speaker. At 0, every source is kept."""
