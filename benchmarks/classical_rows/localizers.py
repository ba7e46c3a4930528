"""The grid searches and their peers, from spectra to peaks: batch 4, 7 microphones, 4 s, 360 directions, 0.3 to 4 kHz.

Both sides prepare the array beforehand, except in the row of new arrays. No peer has Capon, DUET, or MUSIC's GEVD and
GSVD forms; SVD-PHAT is compared with the SRP-PHAT that it approximates.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyroomacoustics as pra
import torch
from rows.row import RING, render_test_scenes
from speechbrain.processing import multi_mic
from torch import Tensor

from jointnet.localize import GccPhat, Music, SrpPhat, SvdPhat, Tops
from jointnet.spatial import Grid, Mixture
from jointnet.spatial.angles import compute_unit_vector

BATCH_SIZE = 4
SECONDS = 4
TALKER_COUNT = 2
LOW_HZ = 300
HIGH_HZ = 4000


def create_peer_localizer(name: str) -> pra.doa.DOA:
    return pra.doa.algorithms[name](RING[:, :2].T, 16000, 512, num_src=TALKER_COUNT, n_grid=360)


def run_pyroomacoustics(localizer_or_name: pra.doa.DOA | str, spectra: np.ndarray) -> None:
    for spectrum in spectra:
        localizer = (
            create_peer_localizer(localizer_or_name) if isinstance(localizer_or_name, str) else localizer_or_name
        )
        localizer.locate_sources(spectrum, freq_range=[LOW_HZ, HIGH_HZ])


def run_speechbrain(search: Callable[[Tensor], Tensor], spectra: Tensor) -> Tensor:
    """On one SCM per utterance. Its modules take one per frame, and are slower."""
    return search(multi_mic.Covariance(average=False)(spectra).mean(1, keepdim=True))


def generate_rows() -> Iterator[tuple[str, str, Callable[[], object], Callable[[], object]]]:
    waveform, _, array, _ = render_test_scenes(torch.full((BATCH_SIZE,), 16000 * SECONDS), TALKER_COUNT)
    mixture = Mixture(waveform, array)
    settings = TALKER_COUNT, 360, LOW_HZ, HIGH_HZ
    spectra = mixture.spectrum.contiguous().numpy()
    band = mixture.stft.band(LOW_HZ, HIGH_HZ)
    grid = Grid.circle(360)
    for task, localizer, name in [
        ("SRP-PHAT", SrpPhat(*settings), "SRP"),
        ("SVD-PHAT", SvdPhat(*settings), "SRP"),
        ("MUSIC", Music(*settings, normalized=False), "MUSIC"),
        ("Normalized MUSIC", Music(*settings), "NormMUSIC"),
        ("TOPS", Tops(*settings), "TOPS"),
    ]:
        yield (
            task,
            "pyroomacoustics",
            partial(localizer, mixture),
            partial(run_pyroomacoustics, create_peer_localizer(name), spectra),
        )
    yield (
        "SRP-PHAT, new arrays",
        "pyroomacoustics",
        lambda: SrpPhat(*settings)(Mixture(mixture.spectrum, replace(array), mixture.lengths)),
        partial(run_pyroomacoustics, "SRP", spectra),
    )
    band_spectra = torch.view_as_real(mixture.spectrum[:, :, band]).permute(0, 3, 2, 4, 1).contiguous()
    unit_vectors = compute_unit_vector(grid.azimuth, grid.elevation)
    steering_vectors = multi_mic.steering(multi_mic.doas2taus(unit_vectors, array.positions[0], 16000), 257)[:, band]
    for task, localizer, search in [
        ("GCC-PHAT", GccPhat(*settings), multi_mic.GccPhat()),
        ("SRP-PHAT", SrpPhat(*settings), partial(multi_mic.SrpPhat._srp_phat, As=steering_vectors, doas=unit_vectors)),
        (
            "MUSIC",
            Music(*settings),
            partial(multi_mic.Music._music, As=steering_vectors, doas=unit_vectors, n_sig=TALKER_COUNT),
        ),
    ]:
        yield task, "SpeechBrain", partial(localizer, mixture), partial(run_speechbrain, search, band_spectra)
