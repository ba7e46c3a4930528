"""The model that `jointnet.load` returns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jointnet.inference.enrollment import Enrollment
from jointnet.inference.offline import transcribe_recording
from jointnet.inference.recording import open_recording
from jointnet.inference.streaming import LiveStream
from jointnet.inference.transcript import Transcript
from jointnet.io.audio import SAMPLE_RATE
from jointnet.model import JointModel
from jointnet.model.slot_selection import Region
from jointnet.recognize import Recognizer
from jointnet.utils.errors import UserError


class InferenceModel(JointModel):
    """A `JointModel` with `transcribe` and `stream`. It adds no parameters and no state."""

    def transcribe(
        self,
        audio: str | Path | Any,
        array: Any = None,
        *,
        sample_rate: int = SAMPLE_RATE,
        talkers: int | None = None,
        direction: float | None = None,
        beamwidth: float | None = None,
        recognizer: Recognizer | bool = True,
        enroll: Mapping[str, Any] | None = None,
    ) -> Transcript:
        """Localize, separate, diarize and recognize a recording.

        `audio` is a file, a list of one file per channel, or samples (channel, sample) at `sample_rate`.
        `array` is a preset's name, a JSON file or (mic, 3) positions; for a file it defaults to STEM.array.json.
        A geometry-free model needs it only for azimuths.
        `talkers` fixes the number of speakers.
        `direction` keeps only talkers within half of `beamwidth` of that azimuth, both in degrees.
        `recognizer` replaces the model's recognizer; False leaves the words empty.
        `enroll` maps names to clips, in any form of `audio`. A speaker whose voice matches a clip gets its name.
        """
        region = Region.from_options(direction, beamwidth, talkers)
        if not isinstance(recognizer, Recognizer | bool):
            raise UserError(
                f"recognizer: {recognizer!r} is not a Recognizer. Pass jointnet.load_recognizer(name), or False."
            )
        default_recognizer = self.recognizer if recognizer else None
        enrollment = Enrollment(self, enroll, sample_rate) if enroll else None
        transcript = transcribe_recording(
            self,
            open_recording(audio, array, sample_rate, self.needs_array, self.is_blind),
            recognizer if isinstance(recognizer, Recognizer) else default_recognizer,
            talkers,
            region,
        )
        if enrollment is not None:
            enrollment.label_speakers(transcript)
        return transcript

    def stream(
        self, array: Any = None, *, sample_rate: int = SAMPLE_RATE, channels: int | None = None, name: str = "stream"
    ) -> LiveStream:
        """Start a live stream. `channels` is the channel count of the audio, by default that of `array`."""
        return LiveStream(self, array, sample_rate, channels, name)
