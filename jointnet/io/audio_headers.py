"""The parts of WAV, Ogg and FLAC headers that reveal lost audio, which FFmpeg does not report."""

import os
import re
import struct
from enum import Enum, auto
from typing import BinaryIO

WAV_SIGNATURES = b"RIFF", b"RF64"
PLACEHOLDER_DATA_SIZE = 0x7FFF0000
"""Programs that write a WAV file to a pipe declare a data size of 0, or of at least this."""
TRAILING_METADATA = re.compile(rb"\0?(?:[\w ]{4}|ID3|TAG)")
OGG_HEADER_SIZE = 27
MAX_OGG_PAGE_SIZE = OGG_HEADER_SIZE + 255 + 255 * 255


class SizeStatus(Enum):
    CONSISTENT = auto()
    UNDERSTATED = auto()
    """Samples continue past the declared size, or none is declared: the writer did not finish the header."""
    TRUNCATED = auto()


def check_wav_size(file: BinaryIO) -> SizeStatus:
    """Compare the declared size of a RIFF or RF64 file's data chunk with the bytes that follow its header."""
    file_size = file.seek(0, os.SEEK_END)
    rf64_data_size = None
    file.seek(12)
    while len(header := file.read(8)) == 8:
        chunk_id, chunk_size = struct.unpack("<4sI", header)
        chunk_start = file.tell()
        if chunk_id == b"ds64":
            rf64_data_size = int.from_bytes(file.read(16)[8:], "little")
        if chunk_id == b"data":
            break
        file.seek(chunk_start + chunk_size + chunk_size % 2)
    else:
        return SizeStatus.CONSISTENT  # FFmpeg rejects a file without a data chunk.
    data_size = chunk_size if rf64_data_size is None else rf64_data_size
    if chunk_start + data_size > file_size:
        is_placeholder = rf64_data_size is None and data_size >= PLACEHOLDER_DATA_SIZE
        return SizeStatus.UNDERSTATED if is_placeholder else SizeStatus.TRUNCATED
    file.seek(chunk_start + data_size)
    trailer = file.read(8)
    is_complete = len(trailer) < 8 or TRAILING_METADATA.match(trailer)
    return SizeStatus.CONSISTENT if is_complete else SizeStatus.UNDERSTATED


def check_ogg_size(file: BinaryIO) -> SizeStatus:
    """An Ogg file declares no length. It is truncated if it ends inside a page."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - MAX_OGG_PAGE_SIZE))
    tail = file.read()
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    if len(page) < OGG_HEADER_SIZE:
        return SizeStatus.TRUNCATED
    body_start = OGG_HEADER_SIZE + page[OGG_HEADER_SIZE - 1]
    page_size = body_start + sum(page[OGG_HEADER_SIZE:body_start])
    return SizeStatus.TRUNCATED if len(page) < page_size else SizeStatus.CONSISTENT


def read_flac_position(frame_header: bytes, stream_info: bytes) -> int | None:
    """The position of a FLAC frame's first sample. None if `frame_header` is not a frame's start."""
    if len(frame_header) < 5 or frame_header[:2] not in (b"\xff\xf8", b"\xff\xf9"):
        return None
    # The number is coded as in UTF-8. It counts samples if the block size varies, and otherwise frames.
    leading_one_count = 8 - (frame_header[4] ^ 0xFF).bit_length()
    number = frame_header[4] & (0x7F >> leading_one_count)
    for byte in frame_header[5 : 4 + leading_one_count]:
        number = number << 6 | byte & 0x3F
    has_variable_block_size = frame_header[1] & 1
    return number if has_variable_block_size else number * int.from_bytes(stream_info[2:4], "big")
