"""Loading tables and manifests as `Clip` records, which hold labels and file paths but no audio."""

import logging
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from lhotse import SupervisionSegment
from lhotse.cut import Cut
from lhotse.cut.data import DataCut
from lhotse.cut.set import deserialize_cut
from lhotse.serialization import load_jsonl
from torch import Tensor

from jointnet.data.manifests import CUTS_FILENAME, TIME_TOLERANCE_SECONDS, Turn, find_cross_talk
from jointnet.data.shards import get_shard_path, list_shard_manifests, read_shard_audio
from jointnet.data.table import CROSS_TALK_REASON, MAX_LISTED_FILES, parse_table
from jointnet.io.audio import SAMPLE_RATE
from jointnet.io.audio_decoder import DamagedAudioError, probe_audio
from jointnet.io.channel_files import read_channel_files
from jointnet.spatial import Geometry
from jointnet.utils.errors import UserError, format_truncated_list

log = logging.getLogger(__name__)

OVERHANG_REASON = "has the text of a supervision that extends beyond it"


@dataclass(frozen=True, slots=True)
class Talker:
    """One speaker's labels in a clip. Angles are in radians, and spans in seconds from the clip's start."""

    speaker: str
    text: str | None
    azimuth: float | None
    elevation: float
    target: Path | None
    spans: tuple[tuple[float, float], ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Clip:
    """A span of audio: an array recording if it has a `geometry`, and otherwise mono speech."""

    name: str
    files: tuple[Path, ...]
    start: float
    seconds: float
    channels: list[int]
    """Each microphone's index among the concatenated channels of `files`."""
    geometry: Geometry | None
    talkers: tuple[Talker, ...]
    is_in_shard: bool = False
    """Whether its one file is a shard, which holds its audio under its name."""
    snr: float | None = None
    rt60: float | None = None
    session: str | None = None
    """Shared by the recordings that several devices made of one event."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.talkers), len(self.channels)

    def read(self) -> Tensor:
        """(mic, sample)."""
        if self.is_in_shard:
            waveform = read_shard_audio(self.files[0], self.name)
        else:
            waveform = read_channel_files(self.files, self.start, self.seconds)
        self._check_extent(len(waveform), waveform.shape[1] / SAMPLE_RATE)
        is_identity = self.channels == list(range(len(waveform)))
        return waveform if is_identity else waveform[torch.tensor(self.channels)]

    def verify(self) -> None:
        """Raise `DamagedAudioError` if `read` would. Integer PCM needs no decoding for that."""
        probes = [] if self.is_in_shard else [probe_audio(path) for path in self.files]
        if probes and all(probe.is_integer_pcm for probe in probes):
            file_seconds = min(probe.info.seconds for probe in probes)
            self._check_extent(sum(probe.info.channels for probe in probes), file_seconds - self.start)
        else:
            self.read()

    def _check_extent(self, channel_count: int, seconds: float) -> None:
        if seconds <= max(0, self.seconds - 2 * TIME_TOLERANCE_SECONDS) or channel_count <= max(self.channels):
            raise DamagedAudioError(
                f"{format_truncated_list(self.files)}: holds {max(0, seconds):.2f} s on {channel_count} channel(s) of "
                f"cut {self.name}, which needs {self.seconds:.2f} s on {max(self.channels) + 1}. Replace the file."
            )


@dataclass(frozen=True)
class ClipSet:
    clips: list[Clip]
    skipped: dict[str, str]
    """The reason for each row or cut that was left out, by its name."""


def _make_talker(speaker: str, supervisions: list[SupervisionSegment], directory: Path) -> Talker:
    distinct = list({(item.start, item.duration, item.text): item for item in supervisions}.values())
    custom = max(distinct, key=lambda supervision: supervision.duration).custom or {}
    texts = [(supervision.text or "").strip() for supervision in sorted(distinct, key=lambda item: item.start)]
    return Talker(
        speaker,
        " ".join(texts) if all(texts) else None,
        math.radians(custom["azimuth"]) if "azimuth" in custom else None,
        math.radians(custom.get("elevation", 0)),
        directory / custom["target"] if "target" in custom else None,
        tuple((supervision.start, supervision.end) for supervision in distinct),
    )


def _make_clip(cut: Cut, manifest: Path) -> Clip:
    location = f"{manifest}, cut {cut.id}"
    sources = cut.recording.sources if isinstance(cut, DataCut) and cut.has_recording else []
    is_in_shard = [source.type for source in sources] == ["shar"]
    custom = cut.custom or {}
    if not (is_in_shard or {source.type for source in sources} == {"file"}) or cut.recording.transforms:
        raise UserError(
            f"{location}: its audio is in neither plain files nor shards. Use Lhotse's save_audios or to_shar."
        )
    stored_channels = [channel for source in sources for channel in source.channels]
    channels = list(map(stored_channels.index, [cut.channel] if isinstance(cut.channel, int) else cut.channel))
    geometry = Geometry.of(custom["array"]) if "array" in custom else None
    if geometry is not None:
        channels = [channels[index] for index in geometry.resolve_channels(len(channels), location)]
    by_speaker = defaultdict(list)
    for supervision in cut.supervisions:
        by_speaker[supervision.speaker or supervision.id].append(supervision)
    if geometry is None and (len(channels) > 1 or len(by_speaker) > 1):
        cause = f"{len(channels)} channels" if len(channels) > 1 else f"{len(by_speaker)} speakers"
        raise UserError(
            f"{location}: has {cause} but no custom field 'array'. Add it, or use 'jointnet prepare table'."
        )
    talkers = tuple(_make_talker(speaker, group, manifest.parent) for speaker, group in by_speaker.items())
    if geometry is None and not talkers:
        talkers = (Talker(cut.recording.id, None, None, 0.0, None),)
    files = (get_shard_path(manifest),) if is_in_shard else tuple(Path(source.source) for source in sources)
    metadata = {name: custom.get(name) for name in ("snr", "rt60", "session")}
    return Clip(cut.id, files, cut.start, cut.duration, channels, geometry, talkers, is_in_shard, **metadata)


def read_cuts(path: Path) -> list[Cut]:
    if not path.is_file():
        part_names = [manifest.parent.name for manifest in sorted(path.parent.glob(f"*/{CUTS_FILENAME}"))]
        hint = "Make it with 'jointnet prepare'."
        if part_names:
            hint = f"Name one of its parts: {format_truncated_list(part_names)}."
        raise UserError(f"{path.parent}: there is no {path.name} in it. {hint}")
    try:
        return [deserialize_cut(record) for record in load_jsonl(path)]
    except (OSError, EOFError, AttributeError, KeyError, TypeError, ValueError, zlib.error) as error:
        raise UserError(f"{path}: not a Lhotse cut manifest ({error!r}). Make it with 'jointnet prepare'.") from None


def _has_overhanging_text(clip: Clip) -> bool:
    """Lhotse's windows and truncation keep the whole text of a supervision that they cut."""
    spans = (span for talker in clip.talkers if talker.text for span in talker.spans)
    return any(start < -TIME_TOLERANCE_SECONDS or end > clip.seconds + TIME_TOLERANCE_SECONDS for start, end in spans)


def _find_mono_mixtures(clips: Iterable[Clip]) -> list[Clip]:
    """The mono clips that overlap another speaker's clip on the same channel."""
    by_channel = defaultdict(list)
    for clip in clips:
        if clip.geometry is None and not clip.is_in_shard:
            by_channel[clip.files, clip.channels[0]].append(clip)
    mixtures = []
    for group in by_channel.values():
        if len(group) > 1:
            turns = [Turn(clip.talkers[0].speaker, clip.start, clip.start + clip.seconds) for clip in group]
            mixtures += [group[index] for index in sorted(find_cross_talk(turns))]
    return mixtures


def _load_manifests(path: Path, manifests: list[Path]) -> ClipSet:
    clips = [_make_clip(cut, manifest) for manifest in manifests for cut in read_cuts(manifest)]
    if not clips:
        raise UserError(f"{format_truncated_list(manifests)}: holds no cuts. Prepare it again.")
    files = {file for clip in clips for file in (*clip.files, *(talker.target for talker in clip.talkers)) if file}
    if missing_files := sorted(file for file in files if not file.is_file()):
        raise UserError(
            f"{path}: its audio is missing: {format_truncated_list(missing_files, MAX_LISTED_FILES)}. "
            "Prepare it again where the audio is."
        )
    reasons = dict.fromkeys(_find_mono_mixtures(clips), CROSS_TALK_REASON)
    reasons |= dict.fromkeys(filter(_has_overhanging_text, clips), OVERHANG_REASON)
    return ClipSet(
        [clip for clip in clips if clip not in reasons], {clip.name: reason for clip, reason in reasons.items()}
    )


def load_clip_set(path: Path, array: str | None = None) -> ClipSet:
    """Load a table, a cut manifest, or a directory that holds a manifest or shards.

    Every audio file must exist. Unusable rows and cuts are logged and left out, unless there are no others.
    """
    if not path.exists():
        raise UserError(f"{path}: no such table, manifest or directory. Check the path.")
    if not path.is_dir() and ".jsonl" not in path.suffixes:
        table = parse_table(path, array)
        table.report_faults(skip_damaged=True, skip_missing=False)
        return ClipSet([_make_clip(cut, path) for cut in table.cuts], table.skipped)
    clip_set = _load_manifests(
        path, (list_shard_manifests(path) or [path / CUTS_FILENAME]) if path.is_dir() else [path]
    )
    descriptions = format_truncated_list([f"{name} {reason}" for name, reason in clip_set.skipped.items()], 3)
    if not clip_set.clips:
        raise UserError(f"{path}: no cut is usable: {descriptions}. Cut where no one is speaking.")
    if clip_set.skipped:
        log.warning("%s: leaving out %d cut(s): %s", path, len(clip_set.skipped), descriptions)
    return clip_set


def load_clips(paths: Iterable[str | Path], array: str | None = None) -> list[Clip]:
    """The clips of `load_clip_set` for each path, in order."""
    return [clip for path in paths for clip in load_clip_set(Path(path), array).clips]
