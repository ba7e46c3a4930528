"""Rendering of sampled scenes and dry speech into multichannel mixtures and per-talker training targets."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from jointnet.io.audio import SAMPLE_RATE
from jointnet.simulate.acoustics import Acoustics
from jointnet.simulate.degradations import apply_degradations
from jointnet.simulate.moving_sources import render_motion_residual
from jointnet.simulate.noise import (
    apply_spectral_tilt,
    compute_diffuse_mixing,
    generate_coherent_noise,
    generate_white_noise,
    split_seeds,
)
from jointnet.simulate.rir import SAMPLES_PER_METRE, Rooms, compute_rirs, find_fft_size
from jointnet.spatial import Array, Geometry
from jointnet.spatial.numerics import full_precision, make_length_mask, make_safe_denominator

EQUALIZER_TERMS = 6
PEAK_AMPLITUDE = 0.5


def _stack_padded(rows: Sequence[np.ndarray]) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=torch.float32) for row in rows], batch_first=True)


def _stack_arrays(scenes: Sequence[Acoustics]) -> Array:
    array = Array.stack([torch.from_numpy(scene.positions) for scene in scenes])
    if all(scene.geometry is None for scene in scenes):
        return array
    with_metadata = Geometry.stack([scene.geometry or Geometry.of(scene.positions) for scene in scenes])
    return replace(with_metadata, positions=array.positions)


def _stack_measured_rirs(scenes: Sequence[Acoustics], talker_count: int, mic_count: int) -> tuple[Tensor, Tensor]:
    """Return RIRs (batch, source, mic, sample) and arrival times (batch, source), ordered as in `_stack_rooms`."""
    scene_rirs = [scene.measured or [] for scene in scenes]
    if not all(scene_rirs):
        raise ValueError("`scenes` mixes measured and simulated rooms. A batch must contain only one kind.")
    rows = [[noise, *talkers, *[noise] * (talker_count - len(talkers))] for *talkers, noise in scene_rirs]
    max_length = max(rir.response.shape[1] for row in rows for rir in row)
    rirs = np.zeros((len(rows), 1 + talker_count, mic_count, max_length), np.float32)
    for room, source in np.ndindex(rirs.shape[:2]):
        response = rows[room][source].response
        rirs[room, source, : len(response), : response.shape[1]] = response
    return torch.from_numpy(rirs), torch.tensor([[rir.arrival for rir in row] for row in rows])


def _stack_rooms(scenes: Sequence[Acoustics], talker_count: int, array: Array) -> Rooms:
    """Source 0 is the point noise. Padding talkers are silent, and share its position."""
    source_positions = []
    for scene in scenes:
        padding = [scene.noise_position] * (talker_count - len(scene.talker_positions))
        source_positions.append(np.vstack([scene.noise_position, scene.talker_positions, *padding]))
    mic_positions = [scene.centre + scene.positions + scene.position_errors for scene in scenes]
    return Rooms(
        size=_stack_padded([scene.size for scene in scenes]),
        rt60=torch.tensor([scene.rt60 for scene in scenes]),
        sources=_stack_padded(source_positions),
        mics=replace(array, positions=_stack_padded(mic_positions)),
        seeds=torch.tensor([scene.seed for scene in scenes]),
    )


def _sample_equalizers(seeds: Tensor, std_db: Tensor, bin_count: int) -> Tensor:
    """Sample gains (batch, source, bin) that are, in dB, a random cosine series over the square root of frequency."""
    orders = torch.arange(1, EQUALIZER_TERMS + 1, device=std_db.device)[:, None]
    warped_frequencies = torch.linspace(0, 1, bin_count, device=std_db.device).sqrt()
    basis = (orders * warped_frequencies * math.pi).cos() * (2 / EQUALIZER_TERMS) ** 0.5
    coefficients = generate_white_noise(seeds, EQUALIZER_TERMS, std_db.device)
    return (coefficients @ basis * (std_db[..., None] * math.log(10) / 20)).exp()


@torch.no_grad()
@full_precision
def render_scenes(
    scenes: Sequence[Acoustics], speech: Tensor, lengths: Tensor, noise: Tensor | None = None
) -> tuple[Tensor, Tensor, Array]:
    """Render mixtures (batch, mic, sample), targets (batch, talker, sample) and arrays, on the device of `speech`.

    `speech` is (batch, talker, sample), with every turn at unit power. `noise` (batch, sample) is the signal of the
    point noise source, which is synthetic by default. A target is the direct path and the early reflections at
    microphone 0. Talker levels and the SNR (all speech against point and diffuse noise, without the sensor noise) are
    defined at that microphone.
    """
    device = speech.device
    _, talker_count, sample_count = speech.shape
    array = _stack_arrays(scenes)
    if any(scene.measured for scene in scenes):
        rirs, arrivals = _stack_measured_rirs(scenes, talker_count, array.channel_mask.shape[1])
        rirs = rirs.to(device, non_blocking=True)
        mixing = compute_diffuse_mixing(array.to(device))
    else:
        rooms = _stack_rooms(scenes, talker_count, array)
        mixing = compute_diffuse_mixing(rooms.mics.to(device))
        arrivals = rooms.distances[..., 0] * SAMPLES_PER_METRE
        rirs = compute_rirs(rooms, device, mixing)
    scalars = torch.tensor(
        [
            [scene.snr, scene.hiss, scene.point_share, scene.noise_tilt, scene.colouring, scene.early * SAMPLE_RATE]
            for scene in scenes
        ]
    ).to(device, non_blocking=True)
    snr_db, sensor_snr_db, point_fraction, noise_tilt, equalizer_std_db, early_samples = scalars.T[..., None]
    levels = _stack_padded([np.r_[1, scene.levels, np.zeros(talker_count - len(scene.levels))] for scene in scenes])
    mic_gains = _stack_padded([scene.mic_gains for scene in scenes])
    scene_seeds = torch.tensor([scene.seed for scene in scenes])
    levels, mic_gains, arrivals, device_lengths = (
        tensor.to(device, non_blocking=True) for tensor in (levels, mic_gains, arrivals, lengths)
    )
    sample_mask = make_length_mask(lengths, sample_count, device)
    point_seeds, diffuse_seeds, sensor_seeds, equalizer_seeds = split_seeds(scene_seeds + 1, 4).unbind(1)

    def compute_mean_power(waveform: Tensor) -> Tensor:
        return (waveform * sample_mask).square().sum(-1, keepdim=True) / device_lengths[:, None]

    tilted_mixing = apply_spectral_tilt(mixing, noise_tilt[:, 0])
    if noise is None:
        noise = generate_coherent_noise(tilted_mixing[..., :1, :1], point_seeds[:, None], sample_count)[:, 0, 0]
    source_gains = levels * rirs[:, :, 0].square().sum(-1).rsqrt()
    rirs *= source_gains[..., None, None]
    taps = torch.arange(rirs.shape[-1], device=device)
    early_rirs = rirs[:, 1:, 0] * (taps < arrivals[:, 1:, None] + early_samples[..., None])

    fft_size = find_fft_size(sample_count + rirs.shape[-1])

    def invert_spectrum(spectrum: Tensor) -> Tensor:
        return torch.fft.irfft(spectrum, fft_size)[..., :sample_count]

    dry_spectra = torch.fft.rfft(torch.cat([noise[:, None], speech], 1), fft_size)
    if any(scene.colouring for scene in scenes):
        source_seeds = split_seeds(equalizer_seeds, 1 + talker_count)
        dry_spectra *= _sample_equalizers(source_seeds, equalizer_std_db, dry_spectra.shape[-1])
    targets = invert_spectrum(torch.fft.rfft(early_rirs, fft_size).mul_(dry_spectra[:, 1:]))
    source_images = torch.fft.rfft(rirs, fft_size).mul_(dry_spectra[:, :, None])
    speech_image = source_images[:, 1:].sum(1)
    for room, scene in enumerate(scenes):
        for talker in scene.walking_speeds.nonzero()[0].tolist():
            path = torch.from_numpy(scene.compute_paths(sample_count)[talker]).float().to(device, non_blocking=True)
            dry_waveform = invert_spectrum(dry_spectra[room, 1 + talker]) * source_gains[room, 1 + talker]
            residual = render_motion_residual(rooms, room, path, dry_waveform, scene.early * SAMPLE_RATE)
            speech_image[room] += torch.fft.rfft(residual[:-1], fft_size)
            targets[room, talker] += residual[-1]

    point_power = compute_mean_power(invert_spectrum(source_images[:, 0, 0]))
    speech_power = make_safe_denominator(compute_mean_power(invert_spectrum(speech_image[:, 0])))
    noise_power = speech_power * 10 ** (-snr_db / 10)
    point_gain = (noise_power * point_fraction / make_safe_denominator(point_power)).sqrt()
    mixture = invert_spectrum(speech_image.addcmul_(source_images[:, 0], point_gain[..., None].to(speech_image.dtype)))

    diffuse_noise = generate_coherent_noise(tilted_mixing, diffuse_seeds[:, None], sample_count)[:, 0]
    diffuse_gain = (noise_power * (1 - point_fraction) / compute_mean_power(diffuse_noise[:, 0])).sqrt()
    mixture = mixture.addcmul(diffuse_noise, diffuse_gain[..., None])
    for room, scene in enumerate(scenes):
        apply_degradations(scene.degradations, mixture[room], targets[room], speech_power[room])
    sensor_gain = (speech_power * 10 ** (-sensor_snr_db / 10)).sqrt()
    sensor_noise = generate_white_noise(split_seeds(sensor_seeds, mixture.shape[1]), sample_count, device)
    mixture.addcmul_(sensor_noise, sensor_gain[..., None])
    mixture.mul_(mic_gains[..., None]).mul_(sample_mask[:, None])
    peak_gain = PEAK_AMPLITUDE / mixture.abs().amax((1, 2), keepdim=True)
    targets = targets * (peak_gain * mic_gains[:, :1, None] * sample_mask[:, None])
    return mixture.mul_(peak_gain), targets, array.to(device)
