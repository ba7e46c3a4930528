"""Audio decoding with PyAV. No other module imports it."""

import io
import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from jointnet.io.audio_headers import WAV_SIGNATURES, SizeStatus, check_ogg_size, check_wav_size, read_flac_position
from jointnet.utils.errors import UserError

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

SAMPLE_EXACT_FORMATS = {"wav", "w64", "aiff", "caf", "au", "nistsphere", "flac", "ogg", "mp3"}
"""Containers whose timestamps count samples. Others round or jitter them, and are sought through a `SeekIndex`."""
SEEK_INDEX_INTERVAL = 16
PREROLL_SECONDS = 0.5
"""A lossy decoder's state converges over this much audio after a seek."""
LOSSY_TOLERANCE_SECONDS = 0.15
"""Encoder delay and padding make a lossy stream differ from its timestamps and its declared length by up to this."""
WAV_OPTIONS = {"probesize": "32", "max_size": "8192"}
"""Shorten the search for a compressed stream inside the PCM, which takes ten times as long as reading an utterance."""
OPUS_RATES = 8000, 12000, 16000, 24000, 48000
OGG_CHANNEL_ORDERS = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 4, 5, 3],
    7: [0, 2, 1, 5, 6, 4, 3],
    8: [0, 2, 1, 6, 7, 4, 5, 3],
}
"""The decoded channel of each stored channel. FFmpeg reorders Vorbis and Opus channels as if they were loudspeakers."""


class DamagedAudioError(UserError):
    """The content of an audio file cannot be used. Reading it again gives the same result."""


class AudioInfo(NamedTuple):
    channels: int
    samples: int
    rate: int

    @property
    def seconds(self) -> float:
        return self.samples / self.rate


class SeekIndex(NamedTuple):
    """The timestamp and the sample position of every `SEEK_INDEX_INTERVAL`th frame."""

    timestamps: list[int]
    positions: list[int]


@dataclass(frozen=True)
class AudioProbe:
    info: AudioInfo
    """Its sample count is that of the decodable samples, whatever the header declares."""
    is_truncated: bool
    is_integer_pcm: bool
    """If so, every sample is readable: there is no bitstream to corrupt, and no NaN."""
    seek_index: SeekIndex | None
    nominal_rate: int
    """The rate at which libsndfile, and thus Lhotse, reads it. FFmpeg decodes Opus at 48 kHz whatever its source's."""


class AudioDecoder:
    """The first audio stream of an open container. Positions count samples from the first decoded one."""

    def __init__(self, container: "InputContainer", name: str, path: Path | None, size_status: SizeStatus) -> None:
        if not container.streams.audio:
            raise DamagedAudioError(f"{name}: not readable as audio (it has no audio track). Check the file.")
        self._container = container
        self._name = name
        self._path = path
        self._size_status = size_status
        self._stream = container.streams.audio[0]
        codec = self._stream.codec_context
        if codec is None or not codec.sample_rate or not codec.channels:
            raise DamagedAudioError(f"{name}: not readable as audio (its codec parameters are unknown). Replace it.")
        self.rate = codec.sample_rate
        self.channel_count = codec.channels
        self._codec_name = codec.name
        self._format_name = container.format.name
        self._is_lossless = codec.name.startswith("pcm_") or codec.name == "flac"
        self._tolerance = 0 if self._is_lossless else round(LOSSY_TOLERANCE_SECONDS * self.rate)
        self._samples_per_tick = float(self._stream.time_base or 0) * self.rate
        self._declared_count = round((self._stream.duration or 0) * self._samples_per_tick)
        # Opus with channel mapping family 255 has no loudspeaker layout, and is not reordered.
        is_reordered = codec.name == "vorbis" or (codec.name == "opus" and (codec.extradata or b"")[18:19] == b"\1")
        self._channel_order = OGG_CHANNEL_ORDERS.get(codec.channels) if self._is_ogg and is_reordered else None
        self._end_position = math.inf
        if codec.name == "flac":
            codec.options = {"err_detect": "crccheck+explode"}
        if self._is_ogg and codec.name == "vorbis" and self._declared_count:
            # FFmpeg trims a stream of one page wrongly. An Ogg duration comes from the last page, not from a header.
            codec.options = {"flags2": "+skip_manual"}
            self._end_position = self._declared_count

    @property
    def _is_ogg(self) -> bool:
        return self._format_name == "ogg"

    def read(self, start: int = 0, sample_count: int | None = None) -> np.ndarray:
        """Float32 (channel, sample) from position `start`: `sample_count` samples, or fewer where the file ends."""
        return self._join_blocks(list(self._decode_blocks(start, sample_count)))

    def read_blocks(self, block_size: int) -> Iterator[np.ndarray]:
        """The whole stream as float32 (channel, sample) blocks of `block_size` samples. The last may be shorter."""
        pending: list[np.ndarray] = []
        pending_count = 0
        for block in self._decode_blocks(0, None):
            while pending_count + block.shape[1] >= block_size:
                yield self._join_blocks([*pending, block[:, : block_size - pending_count]])
                block = block[:, block_size - pending_count :]
                pending = []
                pending_count = 0
            pending.append(block)
            pending_count += block.shape[1]
        if pending_count:
            yield self._join_blocks(pending)

    def _decode_blocks(self, start: int, sample_count: int | None) -> Iterator[np.ndarray]:
        """A (channel, sample) block per frame, in the codec's sample format."""
        end = min(self._end_position, math.inf if sample_count is None else start + sample_count)
        for position, frame in self._decode_from(start):
            frame_end = position + frame.samples
            if frame_end > start:
                samples = frame.to_ndarray()
                if not frame.format.is_planar:
                    samples = samples.reshape(-1, self.channel_count).T
                yield samples[:, max(0, start - position) : int(min(frame_end, end)) - position]
            if frame_end >= end:
                return

    def probe(self) -> AudioProbe:
        """Count the samples by decoding the stream's end, or all of it if the container needs a seek index."""
        is_exact = self._format_name in SAMPLE_EXACT_FORMATS
        seek_index = SeekIndex([], [])
        sample_count = 0
        timestamp_end = 0.0  # Beyond the sample count where a recorder dropped audio and left a gap.
        for frame_index, (position, frame) in enumerate(self._decode_from(self._declared_count - 1 if is_exact else 0)):
            sample_count = int(min(position + frame.samples, self._end_position))
            timestamp_end = ((frame.pts or 0) - (self._stream.start_time or 0)) * self._samples_per_tick + frame.samples
            if frame_index % SEEK_INDEX_INTERVAL == 0 and frame.pts is not None:
                seek_index.timestamps.append(frame.pts)
                seek_index.positions.append(position)
        # Other formats' durations are estimates, as is that of an MP3 file without the header that gives a start time.
        is_declared = self._format_name in ("flac", "aiff", "nistsphere") or "mp4" in self._format_name
        is_declared = is_declared or (self._format_name == "mp3" and bool(self._stream.start_time))
        is_short = is_declared and max(sample_count, round(timestamp_end)) < self._declared_count - self._tolerance
        return AudioProbe(
            AudioInfo(self.channel_count, sample_count, self.rate),
            is_truncated=is_short or self._size_status is SizeStatus.TRUNCATED,
            is_integer_pcm=self._codec_name.startswith(("pcm_s", "pcm_u")),
            seek_index=None if is_exact else seek_index,
            nominal_rate=self._find_nominal_rate(),
        )

    def _find_nominal_rate(self) -> int:
        if not (self._is_ogg and self._codec_name == "opus"):
            return self.rate
        source_rate = int.from_bytes((self._stream.codec_context.extradata or b"")[12:16], "little")
        return next((rate for rate in OPUS_RATES if rate >= source_rate), self.rate)

    def _decode_frames(self, min_timestamp: float = -math.inf) -> Iterator["AudioFrame | None"]:
        """Frames from the demuxer's current position, with None for a packet that cannot be decoded."""
        import av

        stream_info = self._stream.codec_context.extradata or b""
        with suppress(av.InvalidDataError, av.EOFError):  # The demuxer reached a truncated end.
            for packet in self._container.demux(self._stream):
                if self._format_name == "flac":
                    # FFmpeg counts timestamps up, and so would hide a frame that it dropped as corrupt.
                    packet.pts = read_flac_position(bytes(memoryview(packet)[:11]) if packet.size else b"", stream_info)
                if packet.pts is not None and packet.pts + (packet.duration or math.inf) <= min_timestamp:
                    continue
                try:
                    yield from packet.decode()
                except av.FFmpegError:
                    yield None

    def _decode_from(self, start: int) -> Iterator[tuple[int, "AudioFrame"]]:
        """Consecutive frames with their positions, the first of which is at most `start`."""
        frames = self._decode_frames()
        # A lossy stream may begin inside a frame. In a lossless one, an error at the start is damage.
        if (first_frame := next(frames if self._is_lossless else filter(None, frames), None)) is None:
            yield from self._number_frames(chain([None], frames), 0)
            return
        first_position = 0
        if self._end_position < math.inf:  # Untrimmed, the stream begins with a priming frame.
            first_position = min(0, (first_frame.pts or 0) - (self._stream.start_time or 0))
        target = start - (0 if self._is_lossless else round(PREROLL_SECONDS * self.rate))
        if target < 4 * first_frame.samples or first_frame.pts is None:
            yield from self._number_frames(chain([first_frame], frames), first_position)
        elif seek_result := self._seek(target, start, first_frame.pts - first_position):
            yield from self._number_frames(*seek_result)
        else:
            assert self._path is not None, "Audio in memory is decoded from its start."
            with open_decoder(self._path) as decoder:
                yield from decoder._decode_from(0)

    def _seek(self, target: int, start: int, origin: int) -> tuple[Iterator["AudioFrame | None"], int] | None:
        """Frames from about position `target`, and the first one's position. None if the seek misses `start`."""
        import av

        anchors = None
        timestamp = origin + math.floor(target / self._samples_per_tick)
        if self._format_name not in SAMPLE_EXACT_FORMATS:
            assert self._path is not None
            seek_index = probe_audio(self._path).seek_index
            assert seek_index is not None
            # Some decoders drop the first frame after a seek, so the entry before the last usable one is sought.
            if (entry := bisect_right(seek_index.positions, target) - 2) < 1:
                return None
            timestamp = seek_index.timestamps[entry]
            anchors = {seek_index.timestamps[entry + 1]: seek_index.positions[entry + 1]}
        try:
            self._container.seek(timestamp, stream=self._stream)
        except av.FFmpegError:
            return None
        frames = self._decode_frames(timestamp)
        if self._codec_name == "vorbis" and anchors is None:
            next(frames, None)  # The length of a Vorbis frame depends on the previous one, which was not decoded.
        for frame in frames if self._is_lossless else filter(None, frames):
            if frame is None or frame.pts is None:
                return None
            position = (
                round((frame.pts - origin) * self._samples_per_tick) if anchors is None else anchors.get(frame.pts)
            )
            if position is not None:
                return (chain([frame], frames), position) if position <= start else None
        return None

    def _number_frames(
        self, frames: Iterator["AudioFrame | None"], position: int
    ) -> Iterator[tuple[int, "AudioFrame"]]:
        """Add each frame's position. Undecodable packets at the end are a truncation; before it, they are damage."""
        is_exact = self._format_name in SAMPLE_EXACT_FORMATS
        origin = None
        follows_error = False
        for frame in frames:
            if frame is None:
                follows_error = self._format_name != "mp3"  # MP3 streams may have tags between their frames.
                continue
            gap = 0
            if is_exact and frame.pts is not None:
                timestamp_position = round(frame.pts * self._samples_per_tick)
                origin = timestamp_position - position if origin is None else origin
                gap = timestamp_position - origin - position
            if follows_error or gap > self._tolerance:
                raise DamagedAudioError(f"{self._name}: damaged at {position / self.rate:.2f} s. Replace the file.")
            if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self.channel_count):
                raise DamagedAudioError(
                    f"{self._name}: its sample rate or channel count changes at {position / self.rate:.2f} s. "
                    "Convert it to one format."
                )
            yield position, frame
            position += frame.samples

    def _join_blocks(self, blocks: list[np.ndarray]) -> np.ndarray:
        """Concatenate blocks as float32 with a full scale of 1, in the stored channel order."""
        samples = np.empty((self.channel_count, sum(block.shape[1] for block in blocks)), np.float32)
        if not blocks:
            return samples
        np.concatenate(blocks, axis=1, out=samples)
        if blocks[0].dtype.kind != "f":
            samples *= 2.0 ** (1 - 8 * blocks[0].itemsize)
        if blocks[0].dtype.kind == "u":
            samples -= 1
        return samples if self._channel_order is None else samples[self._channel_order]


def _check_size(file: BinaryIO) -> tuple[bool, SizeStatus]:
    """Whether the file is a WAV file, and whether its size agrees with its headers."""
    signature = file.read(12)
    if signature.startswith(WAV_SIGNATURES) and signature.endswith(b"WAVE"):
        return True, check_wav_size(file)
    return False, check_ogg_size(file) if signature.startswith(b"OggS") else SizeStatus.CONSISTENT


def _describe_os_error(name: object, error: OSError | ValueError) -> UserError:
    if isinstance(error, PermissionError | IsADirectoryError):
        return UserError(f"{name}: not readable as audio ({error.strerror}). Check the path and its permissions.")
    cause = "" if isinstance(error, FileNotFoundError) else f" ({getattr(error, 'strerror', error)})"
    return UserError(f"{name}: no such audio file{cause}. Check the path.")


@contextmanager
def open_decoder(source: Path | bytes, name: str | None = None) -> Iterator[AudioDecoder]:
    """Open an audio or video file, or its content, for one read or probe. `name` is used in errors."""
    import av

    name = name or str(source)
    path = None if isinstance(source, bytes) else Path(source)
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            is_wav, size_status = _check_size(file)
    except (OSError, ValueError) as error:
        raise _describe_os_error(name, error) from None
    options = {"protocol_whitelist": "file"} | (WAV_OPTIONS if is_wav else {})  # A playlist must not open URLs.
    if size_status is SizeStatus.UNDERSTATED:
        options["ignore_length"] = "1"
    try:
        container = av.open(
            io.BytesIO(source) if isinstance(source, bytes) else Path(source),
            "r",
            format="wav" if is_wav else None,
            container_options=options,
        )
        with container:
            yield AudioDecoder(container, name, path, size_status)
    except av.FFmpegError as error:
        raise DamagedAudioError(f"{name}: not readable as audio ({error.strerror}). Replace or convert it.") from None


@lru_cache(maxsize=2**16)
def _probe_version(path: Path, version: tuple[int, ...]) -> AudioProbe:
    with open_decoder(path) as decoder:
        return decoder.probe()


def probe_audio(path: Path) -> AudioProbe:
    """A file's format and actual length, cached until the file changes."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError) as error:
        raise _describe_os_error(path, error) from None
    return _probe_version(path, (status.st_ino, status.st_size, status.st_mtime_ns))
