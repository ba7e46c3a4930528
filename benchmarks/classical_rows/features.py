"""The features and their peers, from waveforms to 13 mean-normalized cepstra: batch 4, 4 s, 40 bands.

Both sides make their filterbanks beforehand.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torchaudio
from rows.row import render_test_scenes
from spafe.features.gfcc import gfcc
from spafe.features.pncc import pncc
from spafe.features.rplp import plp, rplp
from speechbrain.lobes.features import MFCC
from torch import Tensor

from jointnet.recognize import make_features
from jointnet.spatial import Signal

BATCH_SIZE = 4
SECONDS = 4
BAND_COUNT = 40


def subtract_mean(cepstra: Tensor, time_axis: int) -> Tensor:
    return cepstra - cepstra.mean(time_axis, keepdim=True)


def run_torchaudio_mfcc(transform: torchaudio.transforms.MFCC, waveform: Tensor) -> Tensor:
    orders = [transform(torchaudio.functional.preemphasis(waveform))]
    for _ in range(2):
        orders.append(torchaudio.functional.compute_deltas(orders[-1]))
    return subtract_mean(torch.cat(orders, 1), 2)


def run_spafe(function: Callable[..., np.ndarray], filters: np.ndarray, waveform: Tensor) -> list[np.ndarray]:
    return [
        function(samples, nfilts=BAND_COUNT, nfft=400, fbanks=filters, normalize="ms") for samples in waveform.numpy()
    ]


def run_warped_kaldi_fbank(waveform: Tensor, warps: Tensor) -> list[Tensor]:
    fbank = partial(torchaudio.compliance.kaldi.fbank, num_mel_bins=BAND_COUNT, subtract_mean=True)
    return [fbank(samples[None], vtln_warp=warp) for samples, warp in zip(waveform, warps.tolist(), strict=True)]


def generate_rows() -> Iterator[tuple[str, str, Callable[[], object], Callable[[], object]]]:
    waveform = render_test_scenes(torch.full((BATCH_SIZE,), 16000 * SECONDS), talker_count=1)[0][:, 0].contiguous()
    signal = Signal(waveform)
    warps = torch.linspace(0.9, 1.1, BATCH_SIZE)
    run_jointnet_mfcc = partial(make_features("mfcc", BAND_COUNT), signal)
    mel_options = {"n_fft": 400, "hop_length": 160, "n_mels": BAND_COUNT, "center": False}
    transform = torchaudio.transforms.MFCC(16000, 13, log_mels=True, melkwargs=mel_options)
    speechbrain_mfcc = MFCC(True, False, n_mels=BAND_COUNT, n_mfcc=13)
    yield "MFCC with deltas", "torchaudio", run_jointnet_mfcc, partial(run_torchaudio_mfcc, transform, waveform)
    yield "MFCC with deltas", "SpeechBrain", run_jointnet_mfcc, lambda: subtract_mean(speechbrain_mfcc(waveform), 1)
    for task, kind, function in [
        ("PLP", "plp", plp),
        ("RASTA-PLP", "rasta_plp", rplp),
        ("PNCC", "pncc", pncc),
        ("Gammatone cepstra", "gammatone", gfcc),
    ]:
        features = make_features(kind, BAND_COUNT, deltas=0)
        yield (
            task,
            "spafe",
            partial(features, signal),
            partial(run_spafe, function, features.filters.T.numpy(), waveform),
        )
    log_mel = make_features("log_mel", BAND_COUNT)
    yield (
        "Warped log-mel",
        "torchaudio",
        partial(log_mel, signal, None, warps),
        partial(run_warped_kaldi_fbank, waveform, warps),
    )
