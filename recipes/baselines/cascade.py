"""The classical cascade: WPE (nara_wpe), then AuxIVA for separation and NormMUSIC for DOAs (pyroomacoustics).

It writes ID.json and a WAV file per talker, like `jointnet transcribe --recognizer none`. It has two oracle inputs: the
talker count, and the dry speech, which selects the talkers among AuxIVA's outputs. DOAs are not paired with streams.
"""

import argparse
import glob
import sys
import time
from pathlib import Path

import fast_bss_eval
import numpy as np
import pyroomacoustics as pra
import soundfile as sf
import torch
from nara_wpe.wpe import wpe
from scipy.optimize import linear_sum_assignment
from scipy.signal import istft, stft

sys.path.append(str(Path(__file__).resolve().parents[2]))

from jointnet.io.atomic_write import write_json
from jointnet.io.audio import SAMPLE_RATE, read_audio
from jointnet.io.outputs import OutputSet
from jointnet.spatial import Geometry
from jointnet.utils.progress import track_progress
from recipes.common import ROOMS_HELP, read_scenes

WPE_STFT = {"nperseg": 512, "noverlap": 384}
WPE_SETTINGS = {"taps": 10, "delay": 3, "iterations": 3}
AUXIVA_STFT = {"nperseg": 1024, "noverlap": 768}
AUXIVA_SETTINGS = {"n_iter": 50, "model": "gauss"}
MUSIC_FFT_SIZE = 512
MUSIC_BAND_HZ = [500, 7000]
MUSIC_GRID_SIZE = 360


def apply_wpe(mixture: np.ndarray) -> np.ndarray:
    """Dereverberate (mic, sample). nara_wpe's axes are (freq, mic, frame)."""
    _, _, spectrogram = stft(mixture, **WPE_STFT)
    _, dereverberated = istft(wpe(spectrogram.swapaxes(0, 1), **WPE_SETTINGS).swapaxes(0, 1), **WPE_STFT)
    return dereverberated[:, : mixture.shape[1]]


def apply_auxiva(mixture: np.ndarray, source_count: int) -> np.ndarray:
    """Separate (mic, sample) into (source, sample). pyroomacoustics' axes are (frame, freq, channel)."""
    _, _, spectrogram = stft(mixture, **AUXIVA_STFT)
    _, sources = istft(pra.bss.auxiva(spectrogram.T, n_src=source_count, **AUXIVA_SETTINGS).T, **AUXIVA_STFT)
    return sources[:, : mixture.shape[1]]


def estimate_azimuths(mixture: np.ndarray, mic_positions: np.ndarray, talker_count: int) -> np.ndarray:
    """Return `talker_count` azimuths in degrees. If the pseudospectrum has fewer peaks, they repeat."""
    music = pra.doa.NormMUSIC(
        mic_positions[:, :2].T, SAMPLE_RATE, MUSIC_FFT_SIZE, num_src=talker_count, n_grid=MUSIC_GRID_SIZE
    )
    _, _, spectrogram = stft(mixture, nperseg=MUSIC_FFT_SIZE)
    music.locate_sources(spectrogram, freq_range=MUSIC_BAND_HZ)
    return np.resize(np.degrees(music.azimuth_recon), talker_count)


def select_talker_streams(sources: np.ndarray, dry_paths: list[Path]) -> np.ndarray:
    """Return the rows of `sources` that maximize the total SDR against the dry speech, one per talker."""
    costs = []
    for path in dry_paths:
        reference = read_audio(path)[:1, : sources.shape[1]].double()
        estimates = torch.tensor(sources[:, : reference.shape[1]])
        costs.append(fast_bss_eval.sdr_loss(estimates, reference, pairwise=True, clamp_db=100)[0].numpy())
    _, source_indices = linear_sum_assignment(costs)
    return sources[source_indices]


def write_answer(directory: Path, scene_name: str, streams: np.ndarray, azimuths: np.ndarray) -> None:
    segments = []
    for index, (stream, azimuth) in enumerate(zip(streams, azimuths, strict=False)):
        audio_name = f"{scene_name}.speaker{index + 1}.wav"
        sf.write(directory / audio_name, stream, SAMPLE_RATE, subtype="FLOAT")
        segments.append(
            {
                "session_id": scene_name,
                "speaker": f"speaker{index + 1}",
                "start_time": 0.0,
                "end_time": len(stream) / SAMPLE_RATE,
                "words": "",
                "azimuth": float(azimuth),
                "audio": audio_name,
                "timed_words": [],
            }
        )
    write_json(directory / f"{scene_name}.json", segments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rooms", type=Path, help=ROOMS_HELP)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    scenes = read_scenes(arguments.rooms)
    patterns = [glob.escape(scene["id"]) + suffix for scene in scenes for suffix in (".speaker*.wav", ".json")]
    audio_seconds = 0.0
    start_time = time.perf_counter()
    with OutputSet(arguments.out, "cascade recipe", [arguments.rooms], patterns).stage() as staging_directory:
        for scene in track_progress(scenes, "Scenes"):
            path = arguments.rooms / f"{scene['id']}.wav"
            dry_paths = [arguments.rooms / talker["dry"] for talker in scene["talkers"]]
            mixture = apply_wpe(read_audio(path).double().numpy())
            sources = apply_auxiva(mixture, min(len(dry_paths) + 1, len(mixture)))  # One more output takes the noise.
            mic_positions = np.array(Geometry.of(path.with_suffix(".array.json")).positions)
            azimuths = estimate_azimuths(mixture, mic_positions, len(dry_paths))
            write_answer(staging_directory, scene["id"], select_talker_streams(sources, dry_paths), azimuths)
            audio_seconds += mixture.shape[1] / SAMPLE_RATE
    print(f"{len(scenes)} scenes, real-time factor {(time.perf_counter() - start_time) / audio_seconds:.3f}")


if __name__ == "__main__":
    main()
