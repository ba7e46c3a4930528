"""SDR, STOI and PESQ, the slow signal metrics, each computed by its reference library."""

import warnings

import fast_bss_eval
import pesq
import pystoi
from torch import Tensor

from jointnet.io.audio import SAMPLE_RATE

SDR_FILTER_TAPS = 512
MAX_SDR_DB = 60
MAX_PESQ_SAMPLES = 20 * SAMPLE_RATE
"""The ITU's code has buffers for 50 utterances, and overruns them on longer signals."""

SIGNAL_FLOORS = {"si_sdr": -30.0, "sdr": -30.0, "stoi": 0.0, "pesq": 1.0}
"""The score of a missed talker. No stream scores lower, so dropping one cannot raise a mean."""


def _run_metrics(estimate: Tensor, target: Tensor) -> dict[str, float]:
    estimate, target = (waveform.div(waveform.abs().max()).double().cpu() for waveform in (estimate, target))
    sdr_loss = fast_bss_eval.sdr_loss(estimate, target, SDR_FILTER_TAPS, clamp_db=MAX_SDR_DB, load_diag=1e-12)
    values = {"sdr": -float(sdr_loss)}
    with warnings.catch_warnings(record=True) as too_short_warnings:
        warnings.simplefilter("always", RuntimeWarning)
        stoi = float(pystoi.stoi(target.numpy(), estimate.numpy(), SAMPLE_RATE))
    if not too_short_warnings:
        values["stoi"] = stoi
    if len(target) <= MAX_PESQ_SAMPLES:
        mos = pesq.pesq(SAMPLE_RATE, target.numpy(), estimate.numpy(), "wb", on_error=pesq.PesqError.RETURN_VALUES)
        if mos > 0:  # A negative value is an error code.
            values["pesq"] = float(mos)
    return values


def compute_quality_metrics(estimate: Tensor, target: Tensor) -> dict[str, float]:
    """`sdr`, `stoi` and wide-band `pesq` of two waveforms, without those that are undefined for `target`.

    A silent `estimate` gets `SIGNAL_FLOORS`.
    """
    if not target.any() or len(target) <= SDR_FILTER_TAPS:
        return {}
    values = _run_metrics(estimate, target) if estimate.any() else {}
    is_complete = "stoi" in values and ("pesq" in values or len(target) > MAX_PESQ_SAMPLES)
    defined_metrics = values if is_complete else _run_metrics(target, target)
    return {name: max(values.get(name, SIGNAL_FLOORS[name]), SIGNAL_FLOORS[name]) for name in defined_metrics}
