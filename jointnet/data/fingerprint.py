"""Hashes of a run's input data that do not depend on the directory that holds it."""

from collections.abc import Iterable
from hashlib import sha256

from jointnet.data.clips import Clip


def hash_records(records: Iterable[object]) -> str:
    """The SHA-256 of records made of strings, numbers and sequences of them, in order."""
    digest = sha256()
    for record in records:
        digest.update(f"{record!a}\n".encode())
    return digest.hexdigest()


def describe_clip(clip: Clip) -> tuple[object, ...]:
    """The clip's time span, channels, geometry and labels, with file names in place of paths."""
    geometry = None if clip.geometry is None else clip.geometry.model_dump_json(include={"positions", "sectors"})
    talkers = [
        (talker.speaker, talker.text, talker.azimuth, talker.elevation, talker.spans, talker.target is not None)
        for talker in clip.talkers
    ]
    return [path.name for path in clip.files], clip.start, clip.seconds, clip.channels, geometry, talkers
