"""Moving talkers: the image sources follow a sampled path, and the diffuse tail of the RIR is constant."""

import torch
import torch.nn.functional as F
from torch import Tensor

from jointnet.simulate.rir import MAX_IMAGE_ORDER, SAMPLES_PER_METRE, Rooms, add_image_sources, find_fft_size
from jointnet.spatial.covariance import split_into_blocks

PATH_STEP_SAMPLES = 1024
"""Samples between consecutive positions of a path: 6 cm at 1 m/s. Consecutive RIRs are cross-faded."""


def count_path_steps(sample_count: int) -> int:
    """Count the path positions that cover `sample_count` samples. Position k is at sample k · `PATH_STEP_SAMPLES`."""
    return sample_count // PATH_STEP_SAMPLES + 2


def _overlap_add(frames: Tensor, sample_count: int) -> Tensor:
    """Overlap-add (step, channel, size) to (channel, sample), where frame k starts at path step k - 1."""
    segments = split_into_blocks(frames, PATH_STEP_SAMPLES).permute(2, 1, 0, 3).flatten(2)
    output = frames.new_zeros(frames.shape[1], segments.shape[-1] + len(segments) * PATH_STEP_SAMPLES)
    for index, segment in enumerate(segments):
        output.narrow(1, index * PATH_STEP_SAMPLES, segment.shape[-1]).add_(segment)
    return output[:, PATH_STEP_SAMPLES : PATH_STEP_SAMPLES + sample_count]


def render_motion_residual(
    rooms: Rooms, room_index: int, path: Tensor, dry_waveform: Tensor, early_samples: float
) -> Tensor:
    """Render the difference between a source that moves along `path` (step, 3) and one that stays at `path[0]`.

    Returns (mic + 1, sample): the residual at every microphone, then the residual of the training target, whose RIR
    ends `early_samples` after the direct path.
    """
    device = dry_waveform.device
    room_size = rooms.size[room_index, None].to(device)
    mic_positions = rooms.mics.positions[room_index, None].to(device)
    reflection_coefficient = rooms.reflection_coefficient[room_index, None].to(device)
    max_delay = int((MAX_IMAGE_ORDER + 1) * rooms.size[room_index].norm() * SAMPLES_PER_METRE)
    tap_count = min(max_delay + rooms.pulse_samples, int(rooms.lengths[room_index]))
    image_rirs = dry_waveform.new_zeros(1, len(path), mic_positions.shape[1], tap_count)
    add_image_sources(image_rirs, room_size, reflection_coefficient, path[None], mic_positions, rooms.hrtf)

    arrivals = (path - mic_positions[0, 0]).norm(dim=-1, keepdim=True) * SAMPLES_PER_METRE
    target_rirs = image_rirs[0, :, 0] * (torch.arange(tap_count, device=device) < arrivals + early_samples)
    mic_rirs = image_rirs[0] * rooms.mics.channel_mask[room_index, :, None].to(device)
    rirs = torch.cat([mic_rirs, target_rirs[:, None]], 1)

    padded = F.pad(dry_waveform, (PATH_STEP_SAMPLES, len(path) * PATH_STEP_SAMPLES - len(dry_waveform)))
    frames = padded.unfold(0, 2 * PATH_STEP_SAMPLES, PATH_STEP_SAMPLES) * torch.hann_window(
        2 * PATH_STEP_SAMPLES, device=device
    )
    fft_size = find_fft_size(2 * PATH_STEP_SAMPLES + tap_count)
    spectra = torch.fft.rfft(rirs - rirs[0], fft_size) * torch.fft.rfft(frames, fft_size)[:, None]
    return _overlap_add(torch.fft.irfft(spectra, fft_size), len(dry_waveform))
