"""Lhotse Shar directories. A shard is opened only when a batch needs it, and only that cut's audio is read."""

import tarfile
from functools import lru_cache
from pathlib import Path

from torch import Tensor

from jointnet.io.audio import read_audio
from jointnet.io.audio_decoder import DamagedAudioError
from jointnet.utils.errors import UserError, format_truncated_list


def list_shard_manifests(directory: Path) -> list[Path]:
    """The cut manifests of a Shar directory. Any other directory has none."""
    manifests = sorted(directory.glob("cuts.[0-9]*.jsonl*"))
    if orphans := sorted(set(directory.glob("recording.[0-9]*.tar")) - set(map(get_shard_path, manifests))):
        raise UserError(
            f"{format_truncated_list(orphans, 3)}: the cuts of that shard are missing. Copy the whole directory again."
        )
    return manifests


def get_shard_path(manifest: Path) -> Path:
    """recording.000007.tar for cuts.000007.jsonl.gz."""
    return manifest.with_name(f"recording.{manifest.name.split('.')[1]}.tar")


@lru_cache(maxsize=4096)
def _read_shard_index(shard: Path, modification_time: int) -> dict[str, tuple[int, int]]:
    """Each cut's byte offset and size, from the tar headers alone."""
    with tarfile.open(shard, "r:") as archive:
        members = (member for member in archive if not member.name.endswith(".json"))
        return {member.name.rpartition(".")[0]: (member.offset_data, member.size) for member in members}


def read_shard_audio(shard: Path, cut_name: str) -> Tensor:
    """One cut's audio as (channel, sample)."""
    try:
        offset, size = _read_shard_index(shard, shard.stat().st_mtime_ns)[cut_name]
    except (tarfile.TarError, KeyError):
        raise DamagedAudioError(
            f"{shard}: damaged, or without the audio of cut {cut_name}. Copy or write it again."
        ) from None
    with shard.open("rb") as file:
        file.seek(offset)
        return read_audio(file.read(size), name=f"{shard}, cut {cut_name}")
