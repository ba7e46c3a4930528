"""Import Resemblyzer's voice encoder, and fit its projection to speech in simulated rooms."""

import io
import zipfile
from collections import defaultdict
from pathlib import Path

import torch

from jointnet.data import Corpus, DataSettings
from jointnet.extract import SpeakerEncoder

SCENES = {"talkers": 1, "mics": 1, "min_turn": [1.5, 4], "rt60": [0, 0.3], "snr": [12, 35], "colouring": 2}
SCENES_PER_SPEAKER = 4
SHRINKAGE = 0.7
"""The weight of the identity in the within-speaker covariance."""


def import_encoder(wheel_path: Path) -> SpeakerEncoder:
    with zipfile.ZipFile(wheel_path) as wheel:
        checkpoint = torch.load(io.BytesIO(wheel.read("resemblyzer/pretrained.pt")), "cpu", weights_only=True)
    encoder = SpeakerEncoder()
    weights = {key: value for key, value in checkpoint["model_state"].items() if key.startswith(("lstm", "linear"))}
    encoder.load_state_dict(encoder.state_dict() | weights)
    return encoder


def compute_training_vectors(encoder: SpeakerEncoder, table: Path) -> torch.Tensor:
    """Return d-vectors (speaker, scene, width) of every speaker in `table`."""
    scenes = Corpus(DataSettings(train=str(table), valid=str(table.with_name("valid.csv")), scenes=SCENES)).make_scenes(
        "train", 0
    )
    by_speaker = defaultdict(list)
    for index in range(len(scenes.clips) * 3):
        scene = scenes.sample_scene(index)
        speaker_scenes = by_speaker[scene.turns[0].clips[0].talkers[0].speaker]
        speaker_scenes += [scene][: SCENES_PER_SPEAKER - len(speaker_scenes)]
    vectors = []
    for speaker_scenes in by_speaker.values():
        if len(speaker_scenes) == SCENES_PER_SPEAKER:
            batch = scenes.load(speaker_scenes).to(torch.device("cpu"))
            waveforms = [waveform[0, :length] for waveform, length in zip(batch.waveform, batch.lengths, strict=True)]
            vectors.append(encoder.compute_d_vectors(waveforms))
    return torch.stack(vectors)


def fit_projection(encoder: SpeakerEncoder, vectors: torch.Tensor) -> None:
    """Remove the mean voice, and normalize the within-speaker covariance (Hatch et al., 2006)."""
    covariance = (vectors - vectors.mean(1, keepdim=True)).flatten(0, 1).T.cov()
    identity = torch.eye(len(covariance))
    covariance = torch.lerp(covariance / covariance.diagonal().mean(), identity, SHRINKAGE)
    whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), identity, upper=False)
    encoder.projection.weight.copy_(whitening)
    encoder.projection.bias.copy_(-whitening @ vectors.mean((0, 1)))
