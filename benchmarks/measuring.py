"""Time and memory of one call, on any device."""

import time
from collections.abc import Callable
from itertools import accumulate

import torch


def read_synchronized_clock(device: torch.device) -> float:
    """Return the time in seconds, after `device` has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(call: Callable[[], object], device: torch.device) -> float:
    start_time = read_synchronized_clock(device)
    call()
    return read_synchronized_clock(device) - start_time


def measure_peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """Return the peak of torch's allocator during the call, minus its allocations before the call."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - initial_bytes
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
