"""Refusing the config keys that would have no effect on `jointnet evaluate`.

A config file may hold a whole run's settings, of which the test data and the decoding are used. A key on the command
line is meant for this evaluation, so it must take effect.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jointnet.data import DataSettings
from jointnet.data.clips import Clip
from jointnet.recognize import Search
from jointnet.spatial import Geometry
from jointnet.train.config_loader import stack_configs
from jointnet.utils.errors import UserError

USED_SECTIONS = ("data", "search", "normalizer", "plugins")
SIMULATION_KEYS = ("data.scenes", "data.test_scenes", "data.test_count", "data.noise")
USED_DATA_KEYS = ("data.train", "data.valid", "data.test", "data.array", "data.batch_seconds", *SIMULATION_KEYS)
MODEL_SECTIONS = ("model", "init", "stages", "tokens")


class Overrides:
    """The (dotted key, YAML value) pairs of the command line."""

    def __init__(self, overrides: Sequence[tuple[str, str]]) -> None:
        self._values: dict[str, Any] = stack_configs([], overrides)
        self._data_values: Mapping[str, Any] = self._values.get("data", {})
        self._keys = [*(key for key in self._values if key != "data"), *(f"data.{key}" for key in self._data_values)]

    def refuse_keys(self, keys: Sequence[str], cause: str) -> None:
        """Raise `UserError` if one of `keys`, each a section or `data.NAME`, was given."""
        for key in self._keys:
            if key in keys:
                raise UserError(f"--{key}: has no effect, since {cause}")

    def refuse_training_keys(self) -> None:
        self.refuse_keys(
            MODEL_SECTIONS,
            "MODEL is scored as stored. Pass --recognizer, or build another model with 'jointnet train' and "
            "--trainer.max_steps=0.",
        )
        training_keys = [key for key in self._keys if key not in (*USED_SECTIONS, *USED_DATA_KEYS)]
        self.refuse_keys(training_keys, "it is a setting of 'jointnet train'. Leave it out.")

    def refuse_unused_search_keys(self, search: Search) -> None:
        """Refuse the weights that the final `search` does not apply."""
        given_keys = self._values.get("search", {})
        if "lm_weight" in given_keys and search.lm is None:
            raise UserError("--search.lm_weight: has no effect, since there is no language model. Set --search.lm.")
        if "word_bonus" in given_keys and search.lm is None and search.size == 1:
            raise UserError("--search.word_bonus: has no effect, since decoding is greedy. Set --search.beam above 1.")

    def refuse_shadowed_data_keys(self, settings: DataSettings, array: str | None) -> None:
        """Refuse the keys that are superseded in the final `settings`, or by `array`, the value of --array."""
        if settings.test is not None:
            self.refuse_keys(["data.train", "data.valid"], "the test data is scored. Pass --data.test=null too.")
        elif settings.valid is not None:
            self.refuse_keys(["data.train"], "data.valid is scored. Pass --data.valid=null too.")
        for section in ("scenes", "test_scenes"):
            for key, value in self._data_values.get(section, {}).items():
                if key == "array" and array not in (None, value):
                    raise UserError(
                        f"--data.{section}.array: has no effect, since --array is given. Give one of the two."
                    )
                if section == "scenes" and settings.test_scenes.get(key, value) != value:
                    raise UserError(
                        f"--data.scenes.{key}: has no effect, since data.test_scenes.{key} is "
                        f"{settings.test_scenes[key]}. Set that key instead."
                    )

    def refuse_inapplicable_data_keys(self, clips: Sequence[Clip], settings: DataSettings, array: str | None) -> None:
        """Refuse the keys, and --array with the value `array`, that apply to none of the test `clips`."""
        geometries = [clip.geometry for clip in clips]
        has_mono_speech = None in geometries
        if not has_mono_speech:
            self.refuse_keys(SIMULATION_KEYS, "the data has only array recordings, which are all scored as they are.")
        if settings.array is None or Geometry.of(settings.array) in geometries:
            return
        if has_mono_speech:
            self.refuse_keys(["data.array"], "no table has array recordings. Use --array to simulate that array.")
        elif array is not None or "data.array" in self._keys:
            raise UserError(
                f"{'--data.array' if array is None else '--array'}: has no effect, since a manifest stores the array "
                "of its recordings. Pass the array to 'jointnet prepare'."
            )


def refuse_unused_configs(names: Sequence[str]) -> None:
    """Refuse a config that sets nothing but the model or the training, such as `music`."""
    for name in names:
        if stack_configs([name]).keys().isdisjoint(USED_SECTIONS):
            raise UserError(
                f"{name}: has no effect, since it sets none of {', '.join(USED_SECTIONS)}, and MODEL is scored as "
                "stored. Leave it out, or pass it to 'jointnet train'."
            )
