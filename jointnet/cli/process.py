"""Process-wide settings. Only the command line applies them, never the library."""

import atexit
import gc
import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from jointnet.utils.errors import Interrupted


def configure_gc() -> None:
    """Run the cycle collector less often: imports and manifests create millions of long-lived objects."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def configure_process(threads: int | None = None) -> None:
    import torch

    if threads:
        torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # RIR tails and saturated masks contain many denormals, which are slow.
    torch.backends.cuda.matmul.allow_tf32 = True  # For networks. `full_precision` disables it for SCMs and solves.
    # oneDNN caches a convolution plan per input shape, and its default of 1024 fragments the heap by gigabytes.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "48")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # The loader checks for missing weights itself.
    logging.getLogger("preprocess").setLevel(logging.ERROR)  # meeteval's logger, which warns of segment-level timings.


@contextmanager
def raise_on_stop_signals() -> Iterator[None]:
    """Raise `Interrupted` on SIGTERM and SIGINT, so that cleanup runs and the exit status is 143 or 130."""

    def raise_interrupted(signal_number: int, frame: object) -> NoReturn:
        raise Interrupted(signal_number)

    handlers = {number: signal.signal(number, raise_interrupted) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)


def suppress_lightning_info_logs() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
