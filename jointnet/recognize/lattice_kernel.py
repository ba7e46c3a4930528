"""The lattice recursion as one Triton kernel: one program per stream, and a parallel scan per row."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _log_add_exp(first, second):  # type: ignore[no-untyped-def]  # Triton interprets annotations as its own types.
    larger = tl.maximum(first, second)
    return larger + tl.log(1 + tl.exp(tl.minimum(first, second) - larger))


@triton.jit
def scan_kernel(steps, output, row_count, column_count, block_size: tl.constexpr):  # type: ignore[no-untyped-def]
    stream = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, block_size)
    steps += stream * row_count * column_count + columns
    output += stream * (row_count + 1) * column_count + columns
    row = tl.zeros([block_size], tl.float64)
    row_index = 0
    while row_index < row_count:
        step = tl.load(steps + row_index * column_count, mask=columns < column_count, other=0)
        row = tl.associative_scan(row + step, 0, _log_add_exp)
        row_index += 1
        tl.store(output + row_index * column_count, row, mask=columns < column_count)


def scan_rows_on_gpu(steps: Tensor) -> Tensor:
    """Compute `lattice.scan_rows` for float64 `steps`."""
    stream_count, row_count, column_count = steps.shape
    output = steps.new_zeros(stream_count, row_count + 1, column_count)
    launch: Any = scan_kernel[(stream_count,)]
    launch(steps.contiguous(), output, row_count, column_count, triton.next_power_of_2(column_count))
    return output
