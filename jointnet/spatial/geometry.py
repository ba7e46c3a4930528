"""The user's description of one array: parsed from a preset, JSON or SOFA, validated, and mapped to file channels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from jointnet.spatial.array import MASKED_LOGIT, Array
from jointnet.spatial.hrtf import Hrtf
from jointnet.spatial.presets import PRESETS
from jointnet.spatial.sectors import DEGREES, SectorList, compute_sector_weights
from jointnet.spatial.sofa import SOFA_SUFFIX, read_hrtf, read_sofa
from jointnet.utils.errors import UserError, suggest_closest_name
from jointnet.utils.validation import Settings, read_json, validate

SIDECAR_SUFFIX = ".array.json"
MAX_MICROPHONES = 64
MAX_CHANNELS = 1024
MAX_APERTURE_METRES = 2.0
MIN_SPACING_METRES = 1e-3


class Geometry(Settings):
    positions: list[list[float]]
    """[x, y, z] per microphone, in metres."""
    channels: list[Annotated[int, Field(ge=0, lt=MAX_CHANNELS)]] | None = None
    """The zero-based file channel of every microphone. The default is all channels, in order."""
    file_channels: Annotated[int, Field(ge=1, le=MAX_CHANNELS)] | None = None
    """The number of channels that the device writes. If set, a file with only the microphones is accepted too."""
    sectors: SectorList | None = None
    """The azimuths at which talkers may be. The default is all."""
    sofa: str | None = None
    """A SOFA file that supplies measured steering vectors, and the default for `positions`."""

    @model_validator(mode="before")
    @classmethod
    def _fill_positions_from_sofa(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("sofa"), str):
            return values
        path = Path(values["sofa"]).resolve()
        return {"positions": read_sofa(path).positions.round(6).tolist()} | values | {"sofa": str(path)}

    @field_validator("positions")
    @classmethod
    def _validate_positions(cls, positions: list[list[float]]) -> list[list[float]]:
        if not 1 <= len(positions) <= MAX_MICROPHONES:
            raise ValueError(f"{len(positions)} microphones. Specify 1 to {MAX_MICROPHONES}, selected with 'channels'.")
        if invalid_sizes := {len(position) for position in positions} - {3}:
            is_transposed = len(positions) in (2, 3) and min(invalid_sizes) > 3
            hint = "The table looks transposed: write" if is_transposed else "Write"
            raise ValueError(f"a row has {min(invalid_sizes)} numbers. {hint} one [x, y, z] per microphone.")
        aperture = 0.0
        for first, second in combinations(range(len(positions)), 2):
            spacing = math.dist(positions[first], positions[second])
            if spacing < MIN_SPACING_METRES:
                raise ValueError(f"microphones {first} and {second} have the same position. Correct one of them.")
            aperture = max(aperture, spacing)
        if aperture > MAX_APERTURE_METRES:
            likely_unit = "millimetres" if aperture > 40 else "centimetres"
            raise ValueError(
                f"the aperture is {aperture:.3g} m, and the limit is {MAX_APERTURE_METRES:g} m. "
                f"If the positions are in {likely_unit}, convert them to metres."
            )
        return positions

    @model_validator(mode="after")
    def _validate_channels(self) -> Self:
        if self.channels is None:
            return self
        if not len(set(self.channels)) == len(self.channels) == len(self.positions):
            raise ValueError(f"'channels' must list {len(self.positions)} different channels, one per position.")
        if max(self.channels) >= (self.file_channels or MAX_CHANNELS):
            raise ValueError(f"'channels' are zero-based, and must be less than file_channels={self.file_channels}.")
        return self

    @model_validator(mode="after")
    def _validate_hrtf(self) -> Self:
        if self.hrtf is not None and (receiver_count := self.hrtf.table.shape[2]) != len(self.positions):
            raise ValueError(f"{self.sofa} has {receiver_count} receivers. Specify as many positions, or omit them.")
        if self.weights is not None and not self.weights.any():
            raise ValueError(f"{self.sofa} has no measurements within the sectors. Widen them.")
        return self

    @classmethod
    def of(cls, array: Any) -> "Geometry":
        """Parse a preset name, a JSON file or its content, a SOFA file, or positions (mic, 3)."""
        if isinstance(array, cls):
            return array
        if not isinstance(array, str | Path):
            values = array.tolist() if hasattr(array, "tolist") else array
            return validate(cls, values if isinstance(values, dict) else {"positions": values}, "array")
        if array in PRESETS:
            return cls(**PRESETS[str(array)])
        path = Path(array)
        if not path.suffix and not path.exists():
            raise UserError(f"array '{array}': neither a preset nor a file. {suggest_closest_name(array, PRESETS)}")
        if path.suffix == SOFA_SUFFIX:
            read_hrtf(path.resolve())  # Called outside `validate`, because its errors already name the file.
            return validate(cls, {"sofa": str(array)}, str(array))
        values = read_json(path)
        if isinstance(values, dict) and isinstance(values.get("sofa"), str):
            values["sofa"] = str(path.parent / values["sofa"])
        return validate(cls, values, str(array))

    @classmethod
    def from_sidecar(cls, audio_path: Path) -> "Geometry":
        """Read the sidecar file STEM.array.json of an audio file."""
        sidecar_path = audio_path.with_suffix(SIDECAR_SUFFIX)
        if not sidecar_path.exists():
            raise UserError(
                f"{audio_path}: its array is not known. Pass --array with a preset or a JSON file, "
                f"or create {sidecar_path.name} in the same directory."
            )
        return cls.of(sidecar_path)

    def within(self, sectors: Any) -> "Geometry":
        """Replace the sectors, given as a string such as '300:120' or as rows of (first, last[, weight])."""
        return self if sectors is None else validate(Geometry, self.model_dump() | {"sectors": sectors})

    def tensor(self) -> Tensor:
        """Return the positions as a float64 tensor (mic, 3)."""
        return torch.tensor(self.positions, dtype=torch.float64)

    @property
    def hrtf(self) -> Hrtf | None:
        return None if self.sofa is None else read_hrtf(Path(self.sofa))

    @property
    def weights(self) -> np.ndarray | None:
        """(360,): the prior weight of every degree, from the sectors and the HRTF's coverage. None if uniform."""
        is_covered = np.ones(DEGREES, bool) if self.hrtf is None else self.hrtf.is_covered
        if self.sectors is None:
            return None if is_covered.all() else is_covered.astype(float)
        return compute_sector_weights(self.sectors) * is_covered

    def array(self) -> Array:
        """Convert to an `Array` with a batch size of 1."""
        return self.stack([self])

    @staticmethod
    def stack(geometries: Sequence["Geometry"]) -> Array:
        """Batch geometries into an `Array`, with their priors and HRTFs."""
        array = Array.stack([geometry.tensor() for geometry in geometries])
        priors = [geometry.weights for geometry in geometries]
        if any(prior is not None for prior in priors):
            normalized = np.array([np.ones(DEGREES) if prior is None else prior / prior.max() for prior in priors])
            array = replace(array, prior=torch.tensor(normalized).log().clamp(min=MASKED_LOGIT).float())
        hrtfs = tuple(geometry.hrtf for geometry in geometries)
        return replace(array, hrtfs=hrtfs) if any(hrtfs) else array

    @property
    def device_channel_count(self) -> int:
        """The number of channels that the device writes."""
        return self.file_channels or (max(self.channels) + 1 if self.channels else len(self.positions))

    def resolve_channels(self, channel_count: int, source_name: str) -> list[int]:
        """Return every microphone's channel in audio of `channel_count` channels. Errors start with `source_name`."""
        mic_count = len(self.positions)
        if channel_count > MAX_CHANNELS:
            raise UserError(
                f"{source_name}: has {channel_count} channels, and the limit is {MAX_CHANNELS}. "
                "Extract the array's channels first."
            )
        is_device_layout = self.file_channels in (None, channel_count)
        if self.channels is not None and channel_count > max(self.channels) and is_device_layout:
            return self.channels
        if channel_count == mic_count and (self.channels is None or self.file_channels is not None):
            return list(range(mic_count))
        expected = f"{mic_count} microphones"
        if self.channels is not None:
            expected += f" on channels {self.channels}" + (f" of {self.file_channels}" if self.file_channels else "")
        actual = "1 channel" if channel_count == 1 else f"{channel_count} channels"
        raise UserError(
            f"{source_name}: has {actual}, but the array has {expected}. "
            "Use the array that made the recording, or select the channels with 'channels' in an array file."
        )
