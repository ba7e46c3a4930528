"""The classical extractors and their peers, from a spectrum and masks to spectra: batch 4, 4 microphones, 4 s.

Where no library has the whole method, the peer is assembled from the libraries that have its parts.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyroomacoustics as pra
import torch
import torchaudio.functional as taf
from nara_wpe.wpe import build_y_tilde, get_filter_matrix_v7, perform_filter_operation_v5
from scipy.cluster.vq import kmeans2
from speechbrain.processing.decomposition import gevd
from torch import Tensor

from jointnet.extract import DeepClustering, Gev, MultichannelWiener, SidelobeCanceller, Wpd
from jointnet.spatial import Array, Directions, Geometry, Mixture, Streams

BATCH_SIZE = 4
SECONDS = 4
TAP_COUNT = 5
DELAY = 3
K_MEANS_STEP_COUNT = 5


def compute_scms(y: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    target_scm = taf.psd(y, mask, normalize=False)
    return target_scm, taf.psd(y) - target_scm


def run_speechbrain_gev(y: Tensor, mask: Tensor) -> Tensor:
    """Its solver on one SCM per utterance. Its Gev class takes one per frame, and is slower."""
    rows, columns = torch.triu_indices(y.shape[1], y.shape[1])
    vectors, _ = gevd(*(torch.view_as_real(scm[:, None, :, rows, columns]).mT for scm in compute_scms(y, mask)))
    return taf.apply_beamforming(torch.view_as_complex(vectors[:, 0, :, :, -1].contiguous()), y)


def run_torchaudio_wiener(y: Tensor, mask: Tensor) -> Tensor:
    target_scm, interference_scm = compute_scms(y, mask)
    return taf.apply_beamforming(
        torch.linalg.solve((target_scm + interference_scm).cdouble(), target_scm[..., 0].cdouble()).cfloat(), y
    )


def run_nara_wpd(y: Tensor, mask: Tensor) -> Tensor:
    weights = 1 / (mask * y.abs().square().mean(1))
    dereverberated = []
    for example, inverse_power in zip(y.transpose(1, 2).numpy(), weights.numpy(), strict=True):
        delayed = build_y_tilde(example, TAP_COUNT, DELAY)
        dereverberated.append(
            perform_filter_operation_v5(example, delayed, get_filter_matrix_v7(example, delayed, inverse_power))
        )
    z = torch.from_numpy(np.stack(dereverberated)).transpose(1, 2)
    steering = taf.rtf_power(*compute_scms(z, mask), 0)
    return taf.apply_beamforming(taf.mvdr_weights_rtf(steering, taf.psd(z, weights), 0), z)


def run_pyroomacoustics_gsc(y: Tensor, steering: Tensor) -> list[np.ndarray]:
    """The taps of its subband NLMS are the microphones."""
    beams = (steering.conj() * y).mean(1)
    errors = []
    for beam, blocked in zip(beams.numpy(), (y - steering * beams[:, None]).numpy(), strict=True):
        nlms = pra.adaptive.SubbandLMS(*blocked.shape[:2])
        for frame in range(beam.shape[1]):
            nlms.X[:-1] = blocked[1:, :, frame]
            nlms.update(blocked[0, :, frame], beam[:, frame])
            errors.append(nlms.E)
    return errors


def run_scipy_k_means(embeddings: Tensor) -> list[np.ndarray]:
    return [
        kmeans2(points, points[:3], K_MEANS_STEP_COUNT, minit="matrix")[1]
        for points in embeddings.mT.contiguous().numpy()
    ]


def generate_rows() -> Iterator[tuple[str, str, Callable[[], object], Callable[[], object]]]:
    torch.manual_seed(0)
    array = Array.stack([Geometry.of("respeaker_usb_4_mic_array").tensor()] * BATCH_SIZE)
    mixture = Mixture(torch.randn(BATCH_SIZE, 4, SECONDS * 16000), array)
    directions = Directions.at(torch.rand(BATCH_SIZE, 1))
    y = mixture.spectrum
    logits = torch.randn(BATCH_SIZE, 1, *mixture.spectrum.shape[2:])
    inputs = mixture, directions, Streams(mixture.reference, logits)
    mask = logits[:, 0].sigmoid()
    steering = directions.steering(array, mixture.frequencies)[:, 0, 0].mT[..., None]
    yield "GEV", "SpeechBrain", partial(Gev(), *inputs), partial(run_speechbrain_gev, y, mask)
    yield "Wiener filter", "torchaudio", partial(MultichannelWiener(), *inputs), partial(run_torchaudio_wiener, y, mask)
    yield "WPD", "nara_wpe, torchaudio", partial(Wpd(TAP_COUNT, DELAY), *inputs), partial(run_nara_wpd, y, mask)
    yield (
        "GSC",
        "pyroomacoustics",
        partial(SidelobeCanceller(), *inputs[:2]),
        partial(run_pyroomacoustics_gsc, y, steering),
    )
    embeddings = torch.randn(BATCH_SIZE, 12, mask[0].numel())
    initial_assignments = torch.rand(BATCH_SIZE, 3, mask[0].numel())
    cluster = partial(
        DeepClustering(steps=K_MEANS_STEP_COUNT).assign_clusters,
        embeddings,
        initial_assignments,
        initial_assignments[:, :1],
        torch.zeros(1),
    )
    yield "Deep clustering's k-means", "SciPy", cluster, partial(run_scipy_k_means, embeddings)
