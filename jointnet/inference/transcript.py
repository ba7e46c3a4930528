"""The result of `transcribe`: SegLST segments, and each speaker's waveform and DOA trajectory."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from jointnet.inference.formats import FORMATS
from jointnet.inference.recording import RecordingInfo
from jointnet.inference.seglst import Segment, Trajectory, make_silence_segment
from jointnet.inference.speaker_streams import BinauralStream, Waveforms
from jointnet.inference.transcript_files import SILENCE_SUFFIX, make_transcript_outputs
from jointnet.inference.transcript_page import render_html
from jointnet.io.atomic_write import write_json, write_text
from jointnet.io.audio import SAMPLE_RATE


class Transcript(list[Segment]):
    """The segments, sorted by start time.

    `waveforms` maps each segment's `audio` to its samples, and `courses` each speaker to its DOA trajectory.
    For a model with binaural output, `stereo` holds the two-channel form of each waveform, by file name.
    """

    def __init__(
        self,
        recording: RecordingInfo,
        segments: Iterable[Segment],
        waveforms: Waveforms,
        trajectories: dict[str, Trajectory],
    ) -> None:
        super().__init__(sorted(segments, key=lambda segment: segment["start_time"]))
        self._recording = recording
        self.name = recording.name
        self.seconds = recording.sample_count / SAMPLE_RATE
        self.waveforms = waveforms
        self.courses = trajectories
        self.stereo: dict[str, BinauralStream] = {}

    def save(self, directory: str | Path, formats: Sequence[str] = ()) -> Path:
        """Write NAME.json, NAME.html, a WAV per speaker and any of `text`, `srt` and `rttm`; return the JSON's path.

        Only an unmodified earlier transcript of the same recording is overwritten.
        """
        with make_transcript_outputs(self._recording, Path(directory), formats).stage() as staging_directory:
            path = staging_directory / f"{self.name}.json"
            for filename, stream in (self.waveforms.streams | self.stereo).items():
                stream.save(staging_directory / filename)
            for name in formats:
                write_text(path.with_suffix(FORMATS[name].suffix), FORMATS[name].render(self))
            write_text(path.with_suffix(".html"), render_html(self.name, self.seconds, self, self.courses))
            write_json(path, self)
            if not self:
                write_json(path.with_suffix(SILENCE_SUFFIX), [make_silence_segment(self.name, self.seconds)])
        return Path(directory, path.name)
