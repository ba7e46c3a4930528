"""Reading impulse responses from SOFA files (AES69)."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from jointnet.spatial.hrtf import Hrtf
from jointnet.spatial.measured_rir import MeasuredRirSet, resample_rirs
from jointnet.utils.errors import UserError

SOFA_SUFFIX = ".sofa"
DEFAULT_EAR_POSITIONS = np.array([[0, 0.09, 0], [0, -0.09, 0]])


def _read_positions(sofa: Any, field: str) -> np.ndarray:
    """Read a field as Cartesian positions (point, 3). For moving receivers, those of the first measurement."""
    values = np.atleast_2d(np.asarray(getattr(sofa, field), float))
    values = values[..., 0] if values.ndim == 3 else values
    if getattr(sofa, f"{field}_Type").lower() == "cartesian":
        return values
    azimuth, elevation = np.radians(values.T[:2])
    radius = values[:, 2:]
    return radius * np.c_[np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)]


def _read_source_angles(sofa: Any, source_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Read the azimuths and elevations in the listener's frame, whose yaw and pitch may vary per measurement."""
    offsets = _read_positions(sofa, "SourcePosition") - _read_positions(sofa, "ListenerPosition")
    offsets = np.broadcast_to(offsets, (source_count, 3))
    forward = _read_positions(sofa, "ListenerView") if hasattr(sofa, "ListenerView") else np.eye(1, 3)
    left = np.cross([0, 0, 1], forward)
    up = np.cross(forward, left)
    x, y, z = ((offsets * axis).sum(-1) / np.linalg.norm(axis, axis=-1) for axis in (forward, left, up))
    return np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))


def _read_rirs(sofa: Any) -> np.ndarray:
    """Read the responses (source, mic, sample) at 16 kHz, with the delays of `Data.Delay` applied."""
    rirs = np.asarray(sofa.Data_IR)
    delays = np.atleast_2d(np.asarray(sofa.Data_Delay, float))
    if delays.any():
        fft_size = rirs.shape[-1] + int(delays.max()) + 1
        phase_shift = np.exp(-2j * np.pi * np.fft.rfftfreq(fft_size) * delays[..., None])
        rirs = np.fft.irfft(np.fft.rfft(rirs, fft_size) * phase_shift, fft_size)
    return resample_rirs(rirs, round(np.ravel(sofa.Data_SamplingRate)[0]))


@cache
def read_sofa(path: Path) -> MeasuredRirSet:
    import sofar  # Imported lazily, since most arrays have no SOFA file.

    if path.suffix != SOFA_SUFFIX or not path.is_file():
        raise UserError(f"{path}: no such SOFA file. Check the path, which must end in {SOFA_SUFFIX}.")
    try:
        sofa = sofar.read_sofa(path, verify=False, verbose=False)
        if sofa.GLOBAL_DataType != "FIR" or np.ndim(sofa.Data_IR) != 3:
            raise ValueError(f"its data is of type {sofa.GLOBAL_DataType}")
        rirs = _read_rirs(sofa)
        positions = np.broadcast_to(_read_positions(sofa, "ReceiverPosition"), (rirs.shape[1], 3))
        azimuth, elevation = _read_source_angles(sofa, len(rirs))
    except (OSError, AttributeError, ValueError) as error:
        raise UserError(
            f"{path}: not readable as SOFA impulse responses ({error}). "
            "Use a file of data type FIR, such as a SimpleFreeFieldHRIR."
        ) from None
    is_binaural = len(positions) == 2
    if is_binaural and np.allclose(*positions):  # Many HRTF files do not specify the ear positions.
        positions = DEFAULT_EAR_POSITIONS
    return MeasuredRirSet(str(path), positions, list(rirs), azimuth, elevation).correct_orientation(is_binaural)


@cache
def read_hrtf(path: Path) -> Hrtf:
    return Hrtf.from_rirs(read_sofa(path))
