"""Room impulse responses (RIRs) of shoebox rooms: low-order image sources, and a diffuse tail of decaying noise."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from jointnet.io.audio import SAMPLE_RATE
from jointnet.simulate.noise import compute_diffuse_mixing, generate_coherent_noise, split_seeds
from jointnet.spatial import Array
from jointnet.spatial.array import SPEED_OF_SOUND
from jointnet.spatial.hrtf import Hrtf
from jointnet.utils.errors import UserError

MAX_IMAGE_ORDER = 3
SINC_HALF_TAPS = 16
HRIR_TAPS = 256
SAMPLES_PER_METRE = SAMPLE_RATE / SPEED_OF_SOUND
LOG_60_DB = math.log(1e6)


@dataclass(frozen=True, eq=False)
class Rooms:
    """A batch of rooms, on the CPU. Positions are in metres from a corner."""

    size: Tensor
    """(batch, 3) in metres."""
    rt60: Tensor
    """(batch,) in seconds; 0 is anechoic."""
    sources: Tensor
    """(batch, source, 3): the source positions."""
    mics: Array
    """The microphones, in room coordinates. An HRTF must be the same in all rooms, and faces +x."""
    seeds: Tensor
    """(batch,): the seeds of the diffuse tails."""

    def __post_init__(self) -> None:
        mic_positions = torch.where(self.mics.channel_mask[..., None], self.mics.positions, 0)
        positions = torch.cat([self.sources, mic_positions], 1)
        if ((positions < 0) | (positions > self.size[:, None])).any():
            raise UserError("rooms: a source or a microphone is outside its room. Positions must be in [0, size].")
        if ((self.distances < 0.01) & self.mics.channel_mask[:, None]).any():
            raise UserError("rooms: a source is within 0.01 m of a microphone. Increase the distance.")
        if len(set(self.mics.hrtfs or ())) > 1:
            raise UserError("rooms: the batch contains several HRTFs. Simulate one batch per HRTF.")

    @property
    def hrtf(self) -> Hrtf | None:
        return self.mics.hrtfs[0] if self.mics.hrtfs else None

    @property
    def distances(self) -> Tensor:
        """(batch, source, mic) in metres."""
        return (self.sources[:, :, None] - self.mics.positions[:, None]).norm(dim=-1)

    @property
    def lengths(self) -> Tensor:
        """(batch,): the RIR length in samples, which is the RT60 plus the propagation time along the diagonal."""
        return (self.rt60 * SAMPLE_RATE + self.size.norm(dim=-1) * SAMPLES_PER_METRE).long() + self.pulse_samples + 1

    @property
    def pulse_samples(self) -> int:
        """The duration of an image source's pulse after its arrival."""
        return SINC_HALF_TAPS if self.hrtf is None else HRIR_TAPS

    @property
    def mean_free_path(self) -> Tensor:
        """(batch,): 4V / S, the mean distance between reflections in metres."""
        return 4 * self.size.prod(-1) / (2 * (self.size * self.size.roll(1, -1)).sum(-1))

    @property
    def decay_per_metre(self) -> Tensor:
        """(batch,): the decay of log energy per metre of propagation."""
        return LOG_60_DB / (SPEED_OF_SOUND * self.rt60.clamp(min=1e-6))

    @property
    def reflection_coefficient(self) -> Tensor:
        """(batch,): the amplitude reflection coefficient of the walls."""
        return (-self.decay_per_metre * self.mean_free_path / 2).exp()


def find_fft_size(sample_count: int) -> int:
    """Return the smallest size of the form {8, 9, 10, 12, 15} * 2 ** n that is at least `sample_count`."""
    unit = 2 ** max(sample_count.bit_length() - 4, 0)
    return next(factor * unit for factor in (8, 9, 10, 12, 15, 16) if factor * unit >= sample_count)


@cache
def _get_image_lattice(device: torch.device) -> Tensor:
    """Return (image, 3): the signed reflection count of every image source along every axis."""
    lattice = torch.cartesian_prod(*[torch.arange(-MAX_IMAGE_ORDER, MAX_IMAGE_ORDER + 1)] * 3)
    return lattice[lattice.abs().sum(-1) <= MAX_IMAGE_ORDER].to(device)


def _make_sinc_pulses(fractional_delay: Tensor) -> tuple[Tensor, Tensor]:
    """Make Hann-windowed sincs (..., tap) delayed by `fractional_delay` (...) samples, and the tap offsets (tap,)."""
    taps = torch.arange(1 - SINC_HALF_TAPS, SINC_HALF_TAPS + 1, device=fractional_delay.device)
    phase = ((taps - fractional_delay[..., None]) * math.pi).add_(1e-12)
    return (phase.sin() / phase) * (phase / (2 * SINC_HALF_TAPS)).cos().square_(), taps


def _make_hrir_pulses(fractional_delay: Tensor, offsets: Tensor, hrtf: Hrtf) -> tuple[Tensor, Tensor]:
    """Make delayed HRIRs (..., mic, image, tap) for sources at `offsets` (..., 1, image, 3), and the tap offsets."""
    taps = torch.arange(HRIR_TAPS, device=fractional_delay.device) - HRIR_TAPS // 4
    x, y, z = offsets.squeeze(-3).unbind(-1)
    normalized_frequencies = torch.fft.rfftfreq(HRIR_TAPS, device=fractional_delay.device)
    azimuth = torch.atan2(y, x)
    elevation = torch.atan2(z, torch.hypot(x, y))
    transfer = hrtf.compute_transfer(normalized_frequencies * SAMPLE_RATE, azimuth, elevation).movedim(-1, -3)
    phase_shift = (-2j * math.pi * normalized_frequencies * (fractional_delay[..., None] - taps[0])).exp()
    return torch.fft.irfft(transfer * phase_shift), taps


def add_image_sources(
    rirs: Tensor,
    room_size: Tensor,
    reflection_coefficient: Tensor,
    source_positions: Tensor,
    mic_positions: Tensor,
    hrtf: Hrtf | None = None,
) -> None:
    """Add the image sources (Allen and Berkley, 1979) to `rirs` (batch, source, mic, sample), in place.

    With an `hrtf`, every image source is filtered by the HRIR of its direction.
    """
    lattice = _get_image_lattice(room_size.device)
    room_size = room_size[:, None, None]
    source_positions = source_positions[:, :, None]
    images = lattice * room_size + torch.where(lattice % 2 == 0, source_positions, room_size - source_positions)
    receivers = mic_positions if hrtf is None else mic_positions.mean(1, keepdim=True)
    offsets = images[:, :, None] - receivers[:, None, :, None]
    distance = offsets.norm(dim=-1).clamp(min=0.01)
    delay = distance * SAMPLES_PER_METRE
    pulses, taps = _make_sinc_pulses(delay.frac()) if hrtf is None else _make_hrir_pulses(delay.frac(), offsets, hrtf)
    gain = reflection_coefficient[:, None, None, None] ** lattice.abs().sum(-1) / distance
    pulses.mul_(gain[..., None])
    indices = (delay.long()[..., None] + taps).expand_as(pulses)
    clamped_indices = indices.clamp(0, rirs.shape[-1] - 1)
    rirs.scatter_add_(-1, clamped_indices.flatten(-2), pulses.masked_fill_(clamped_indices != indices, 0).flatten(-2))


def compute_rirs(rooms: Rooms, device: torch.device | str = "cpu", mixing: Tensor | None = None) -> Tensor:
    """Compute RIRs (batch, source, mic, sample) whose direct path has gain 1 / distance and delay distance / c.

    Wall absorption follows Eyring's formula, which can realize any RT60 in any room. The diffuse tail carries the
    energy of the image sources above `MAX_IMAGE_ORDER`. `mixing` is `compute_diffuse_mixing` of the microphones, if
    the caller has already computed it.
    """
    sample_count = int(rooms.lengths.max())
    size, sources, lengths, distances = (
        tensor.to(device, non_blocking=True) for tensor in (rooms.size, rooms.sources, rooms.lengths, rooms.distances)
    )
    wall_parameters = torch.stack([rooms.mean_free_path, rooms.decay_per_metre, rooms.reflection_coefficient])
    mean_free_path, decay_per_metre, reflection_coefficient = wall_parameters.to(device, non_blocking=True)
    mics = rooms.mics.to(device)

    path_length = torch.arange(sample_count, device=device) / SAMPLES_PER_METRE
    tail_fraction = torch.sigmoid((path_length / mean_free_path[:, None] - (MAX_IMAGE_ORDER + 0.5)) / 0.45)
    energy_per_sample = 4 * math.pi / (size.prod(-1) * SAMPLES_PER_METRE)
    sample_mask = torch.arange(sample_count, device=device) < lengths[:, None]
    decay = (-decay_per_metre[:, None] * path_length / 2).exp()
    envelope = (energy_per_sample[:, None] * tail_fraction).sqrt() * decay * sample_mask
    is_after_direct_path = path_length > distances.masked_fill(~mics.channel_mask[:, None], 0).amax(-1, keepdim=True)
    if mixing is None:
        mixing = compute_diffuse_mixing(mics)
    tails = generate_coherent_noise(mixing, split_seeds(rooms.seeds, sources.shape[1]), sample_count)
    rirs = tails * (envelope[:, None] * is_after_direct_path)[:, :, None]

    add_image_sources(rirs, size, reflection_coefficient, sources, mics.positions, rooms.hrtf)
    return rirs.mul_((mics.channel_mask[:, :, None] & sample_mask[:, None])[:, None])
