"""The `data` section of a config."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from jointnet.simulate.settings import SceneSettings
from jointnet.utils.validation import OneOrMore, Range, Settings, UnitInterval, validate

MAX_EXAMPLE_SECONDS = 600
"""A model processes an example in one pass."""
DEFAULT_MAX_SECONDS = 40.0


class Curriculum(Settings):
    """Initial ranges, which move linearly to those of `data.scenes` over the first `scenes`."""

    scenes: PositiveInt
    snr: Range[float] | None = None
    overlap: Range[UnitInterval] | None = None

    def interpolate(self, final: SceneSettings, scene_index: int) -> SceneSettings:
        """`final` with the ranges that apply at that scene."""
        weight = max(0.0, 1 - scene_index / self.scenes)
        initial_ranges = {name: bounds for name in ("snr", "overlap") if (bounds := getattr(self, name))}
        ranges = {
            name: tuple(end + weight * (start - end) for start, end in zip(bounds, getattr(final, name), strict=True))
            for name, bounds in initial_ranges.items()
        }
        return final.model_copy(update=ranges)


class DataSettings(Settings):
    """Each split is one or more tables or manifests. Mono speech is simulated from; array recordings are used as is."""

    train: OneOrMore[str] | None = None
    valid: OneOrMore[str] | None = None
    """Without it, a tenth of the training speakers and array recordings is held out."""
    test: OneOrMore[str] | None = None
    """Without it, the final scores are those of the validation data."""
    array: str | None = None
    """The array of a table's multichannel files that have no STEM.array.json."""
    noise: str | None = None
    """A directory of recordings for the point noise source, which is otherwise synthetic."""
    scenes: SceneSettings = SceneSettings()
    curriculum: Curriculum | None = None
    test_scenes: dict[str, Any] = {}
    """Overrides of `scenes` for validation and test scenes."""
    valid_count: PositiveInt = 64
    test_count: PositiveInt = 200
    batch_seconds: PositiveFloat = 32.0
    max_seconds: Annotated[float, Field(gt=0, le=MAX_EXAMPLE_SECONDS)] = DEFAULT_MAX_SECONDS
    """Longer training utterances are left out."""
    recorded_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The fraction of batches made of array recordings, if there is mono speech too."""
    simulated_first: NonNegativeInt = 0
    """The number of simulated batches before the first batch of recordings."""
    workers: NonNegativeInt = 0

    def get_held_out_scene_settings(self) -> SceneSettings:
        return validate(SceneSettings, self.scenes.model_dump() | self.test_scenes, prefix="data.test_scenes")
