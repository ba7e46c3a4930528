"""A prepared corpus part: whole sessions for scoring, and the short training cuts derived from them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from lhotse import AudioSource
from lhotse import Recording as LhotseRecording
from lhotse.cut import Cut

from jointnet.data.manifests import Turn, group_overlapping_turns, make_cut
from jointnet.data.text_normalizers import NORMALIZERS, NormalizerName
from jointnet.inference.recording import Recording
from jointnet.io.audio import SAMPLE_RATE, inspect_audio
from jointnet.io.channel_files import read_channel_files
from jointnet.spatial import Geometry
from jointnet.utils.errors import UserError, format_truncated_list
from jointnet.utils.validation import Settings, read_json, validate

SESSIONS_FILENAME = "sessions.json"
MAX_CUT_SECONDS = 30.0
MAX_CUT_TALKER_COUNT = 3
MAX_LISTED_FILE_COUNT = 20
"""How many missing files an error message names. It counts the rest."""


class Device(Settings):
    """One microphone array. `geometry.channels` indexes the concatenated channels of all `files`."""

    name: str
    files: list[Path]
    geometry: Geometry
    seconds: float

    def open_recording(self, session_name: str) -> Recording:
        """Return the device's audio as a lazily read recording for inference."""
        assert self.geometry.channels is not None
        source = f"{session_name}, {self.name}"
        sample_count = round(self.seconds * SAMPLE_RATE)
        reader = partial(read_channel_files, self.files)
        return Recording(session_name, source, self.geometry, self.geometry.channels, sample_count, reader)

    def make_lhotse_recording(self, session_name: str) -> LhotseRecording:
        sources = []
        channel_offset = 0
        for path in self.files:
            info = inspect_audio(path)
            sources.append(AudioSource("file", list(range(channel_offset, channel_offset + info.channels)), str(path)))
            channel_offset += info.channels
        sample_count = round(self.seconds * info.rate)
        return LhotseRecording(f"{session_name}_{self.name}", sources, info.rate, sample_count, self.seconds)


class Session(Settings):
    """One meeting or isolated utterance, recorded by one or more devices."""

    name: str
    devices: list[Device]
    turns: list[Turn]
    """Their `text` is normalized, and is None for a redacted turn."""
    condition: str = ""
    scored_from: float = 0.0
    """The start of the scored region under the continuous protocol, in seconds."""

    @property
    def seconds(self) -> float:
        """The duration of the longest device."""
        return max(device.seconds for device in self.devices)

    def make_training_cuts(self) -> Iterator[Cut]:
        """Yield one cut per device and group of overlapping turns, within the duration and talker limits.

        The custom field `session` links the cuts of all devices, so that a split can hold them out together.
        """
        groups = group_overlapping_turns([turn for turn in self.turns if turn.text != ""])
        for device in self.devices:
            recording = device.make_lhotse_recording(self.name)
            for index, group in enumerate(groups):
                end = max(turn.end for turn in group)
                is_recorded = end <= device.seconds + 1e-6
                talker_count = len({turn.speaker for turn in group})
                if is_recorded and end - group[0].start <= MAX_CUT_SECONDS and talker_count <= MAX_CUT_TALKER_COUNT:
                    cut = make_cut(f"{recording.id}-{index}", recording, group, device.geometry)
                    yield cut.with_custom("session", self.name)


def _migrate_format_1_session(session: Session, normalization: str) -> Session:
    """Apply the current text rules and scoring start, and drop AMI's linear Array2 where it was stored as a ring."""
    turns = [replace(turn, text=turn.text and NORMALIZERS[normalization](turn.text)) for turn in session.turns]
    update: dict[str, object] = {"turns": turns}
    if normalization in ("chime7", "chime8"):
        update["scored_from"] = min((turn.start for turn in turns), default=0.0)
    if normalization == "ami" and session.name.startswith("TS"):
        update["devices"] = [device for device in session.devices if device.name == "Array1" or len(device.files) != 8]
    return session.model_copy(update=update)


class Part(Settings):
    """One split of a corpus: the content of sessions.json."""

    format: Literal[1, 2] = 2
    corpus: Literal["libricss", "chime4", "chime6", "ami"]
    name: str
    normalization: NormalizerName
    missing: list[str] | None = None
    """The files that `prepare --partial` went without. None in format 1, which did not record them."""
    sessions: list[Session]

    def list_audio_files(self) -> list[Path]:
        return [path for session in self.sessions for device in session.devices for path in device.files]

    @classmethod
    def read(cls, directory: Path) -> "Part":
        """Load `directory`/sessions.json, and check that every audio file is readable."""
        part = validate(cls, read_json(directory / SESSIONS_FILENAME), str(directory / SESSIONS_FILENAME))
        if part.format == 1:
            sessions = [_migrate_format_1_session(session, part.normalization) for session in part.sessions]
            part = part.model_copy(update={"sessions": sessions})
        if missing := [path for path in part.list_audio_files() if not path.is_file()]:
            raise UserError(
                f"{directory}: its audio is missing: {format_truncated_list(missing, MAX_LISTED_FILE_COUNT)}. "
                "Run 'jointnet prepare' on the corpus's current location."
            )
        for path in part.list_audio_files():
            inspect_audio(path)
        return part
