"""Runs the ONNX graphs of a jointnet export. It needs NumPy, onnxruntime and soundfile, and may be copied freely.

python runner.py meeting.wav --array respeaker_usb_4_mic_array --out out
python runner.py meeting.wav --array array.json --stream
"""

import argparse
import hashlib
import io
import json
import math
import os
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime sends usage events on import.
import onnxruntime

FORMAT_VERSION = 1
MANIFEST = "graphs.json"
SAMPLE_RATE = 16000
MAX_MINUTES = 10
"""Offline audio is not chunked, and the memory of attention is quadratic in its length."""
Arrays = dict[str, np.ndarray]


class Graph:
    def __init__(self, path: Path, threads: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # Errors are raised, not printed.
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        self.session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self._output_names = [output.name for output in self.session.get_outputs()]
        self._initial_state = {}
        for graph_input in self.session.get_inputs():
            if graph_input.name == "first" or graph_input.name.startswith("state"):
                dtype = graph_input.type.removeprefix("tensor(")[:-1].replace("float", "float32")
                self._initial_state[graph_input.name] = np.ones([1] * len(graph_input.shape), dtype)

    def __call__(self, inputs: Arrays, state: Arrays | None = None) -> tuple[Arrays, Arrays]:
        """Return the outputs and, for a step graph, the next state. A `state` of None starts a stream."""
        outputs = dict(
            zip(self._output_names, self.session.run(None, inputs | (state or self._initial_state)), strict=True)
        )
        return outputs, {name: outputs.pop(f"next_{name}", np.array(False)) for name in self._initial_state}


class Talker(NamedTuple):
    azimuth: float | None
    """In degrees, anticlockwise from +x; for a moving talker, in the most active block."""
    waveform: np.ndarray
    words: str


class Update(NamedTuple):
    """The current hypothesis for a slot's utterance, which has ended if `final`. Times are in seconds."""

    slot: int
    start_time: float
    end_time: float
    azimuth: float | None
    words: str
    final: bool


def compute_checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()


def _load_samples(audio: Any) -> np.ndarray:
    """Return (channel, sample) from a file or an array."""
    if isinstance(audio, (str, Path)):
        interleaved, rate = soundfile.read(audio, dtype="float32", always_2d=True)
        if rate != SAMPLE_RATE:
            raise ValueError(f"{audio}: is sampled at {rate} Hz. Resample it to {SAMPLE_RATE} Hz.")
        audio = interleaved.T
    if not np.isfinite(samples := np.atleast_2d(np.asarray(audio, np.float32))).all():
        raise ValueError("audio: some samples are NaN or infinite. Repair the audio.")
    return samples


def _get_slot_activity(outputs: Arrays, slot: int) -> tuple[bool, float | None]:
    """Return whether `slot` of the first example is active, and its azimuth in the most active block."""
    if "activity" not in outputs:
        return bool(outputs["streams"].any()), None
    block = outputs["activity"][0, slot].argmax()
    return outputs["activity"][0, slot, block] > 0.5, round(float(outputs["azimuth"][0, slot, block]), 2) % 360


class Model:
    """`threads` of 0 uses all cores. An array is a preset's name, a JSON file, or positions (mic, 3) in metres."""

    def __init__(self, directory: str | Path = Path(__file__).parent, threads: int = 0) -> None:
        self.directory = Path(directory)
        self.threads = threads
        self._graphs: dict[str, Graph] = {}
        self.manifest = json.loads((self.directory / MANIFEST).read_bytes())
        if self.manifest["format"] != FORMAT_VERSION:
            raise ValueError(
                f"{directory}: has format {self.manifest['format']}, not {FORMAT_VERSION}. Use the runner.py in it."
            )

    def load_graph(self, name: str) -> Graph:
        if name not in self._graphs:
            for filename, expected in self.manifest["graphs"][name]["sha256"].items():
                if not (self.directory / filename).is_file() or compute_checksum(self.directory / filename) != expected:
                    raise ValueError(
                        f"{self.directory / filename}: missing, truncated or altered. Copy the export again."
                    )
            self._graphs[name] = Graph(self.directory / f"{name}.onnx", self.threads)
        return self._graphs[name]

    def decode_tokens(self, tokens: Sequence[int] | np.ndarray) -> str:
        return " ".join("".join(self.manifest["spellings"][token] for token in tokens if token).split())

    def resolve_array(self, array: Any, channel_count: int) -> tuple[np.ndarray, list[int]]:
        """Return the centered positions (1, mic, 3), and each microphone's channel among `channel_count`."""
        if array is None and self.manifest["needs_array"]:
            raise ValueError("array: this model needs it. Give a preset's name, a JSON file or positions.")
        if isinstance(array, (str, Path)):
            if array not in self.manifest["presets"] and not Path(array).is_file():
                raise ValueError(f"array '{array}': not a file, nor one of {', '.join(self.manifest['presets'])}.")
            array = self.manifest["presets"].get(array) or json.loads(Path(array).read_bytes())
        elif not isinstance(array, dict):
            array = {"positions": [[0, 0, 0]], "channels": [0]} if array is None else {"positions": array}
        if "positions" not in array or array.keys() - {"positions", "channels", "file_channels"}:
            raise ValueError(f"array: has {sorted(array)}, but the graphs take 'positions' and 'channels' alone.")
        positions = np.asarray(array["positions"], float)
        if positions.shape[1:] != (3,) or not np.ptp(positions, axis=0).max() <= 2:
            raise ValueError("array: its positions are not one [x, y, z] per microphone, in metres. Correct them.")
        positions = positions - positions.mean(0)
        mic_channels = array.get("channels")
        if (
            mic_channels is None
            or max(mic_channels) >= channel_count
            or array.get("file_channels") not in (None, channel_count)
        ):
            mic_channels = list(range(channel_count))
        if len(mic_channels) != len(positions):
            raise ValueError(f"audio: has {channel_count} channels for {len(positions)} microphones. Check the array.")
        fixed_positions = self.manifest["array"]
        if fixed_positions and np.linalg.norm(positions[:, None] - fixed_positions, axis=2).min(1).max() > 0.002:
            raise ValueError(f"array: this model supports only the one in {MANIFEST}. Use that array.")
        return positions[None].astype(np.float32), mic_channels

    def transcribe(self, audio: Any, array: Any = None, towards: Sequence[float] | None = None) -> list[Talker]:
        """Transcribe a file or samples (channel, sample). A model without a localizer needs azimuths `towards`."""
        samples = _load_samples(audio)
        if (minutes := samples.shape[1] / SAMPLE_RATE / 60) > MAX_MINUTES:
            raise ValueError(f"audio: lasts {minutes:.3g} min, and the limit is {MAX_MINUTES}. Split it, or stream it.")
        positions, mic_channels = self.resolve_array(array, len(samples))
        samples = samples[mic_channels] - samples[mic_channels, :1]
        if not (channel_mask := samples.any(1)).any():
            return []
        if channel_mask.sum() < 1 + self.manifest["needs_array"]:
            raise ValueError("audio: only one microphone works, and DOA estimation needs two. Check the channels.")
        waveform = (samples - samples.mean(1, keepdims=True))[None]
        lengths = np.array([samples.shape[1]], np.int64)
        inputs = {"waveform": waveform, "lengths": lengths, "positions": positions, "live": channel_mask[None]}
        if (towards is not None) != ("towards" in self.manifest["graphs"]["front"]["inputs"]):
            raise ValueError("towards: a model takes azimuths if, and only if, it has extractors but no localizer.")
        outputs, _ = self.load_graph("front")(
            inputs | ({} if towards is None else {"towards": np.array([towards], np.float32)})
        )
        slots = [(*_get_slot_activity(outputs, slot), voice) for slot, voice in enumerate(outputs["streams"][0])]
        talkers = [Talker(azimuth, voice, self.recognize(voice)) for is_active, azimuth, voice in slots if is_active]
        return sorted(talkers, key=lambda talker: talker.azimuth or 0)

    def recognize(self, voice: np.ndarray) -> str:
        if "recognizer" not in self.manifest["graphs"]:
            return ""
        outputs, _ = self.load_graph("recognizer")({"voice": voice[None], "lengths": np.array([len(voice)], np.int64)})
        return self.decode_tokens(outputs["tokens"][0])

    def stream(self, array: Any, channels: int) -> "Stream":
        if "front_step" not in self.manifest["graphs"]:
            raise ValueError(f"{self.directory}: this model cannot stream. Export a causal one.")
        return Stream(self, array, channels)


@dataclass
class _Utterance:
    """Times are sample indices in the stream."""

    start: int
    end: int
    last_active_time: int
    last_token_time: int
    azimuth: float | None = None
    tokens: list[int] = field(default_factory=list)
    pending: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    state: Arrays | None = None


class Stream:
    """Pushes may have any size. An utterance starts when its slot becomes active, and ends at an endpoint."""

    def __init__(self, model: Model, array: Any, channels: int) -> None:
        self.model = model
        self.channels = channels
        self.chunk = model.manifest["graphs"]["front_step"]["chunk"]
        self._timing = model.manifest["live"]
        self._recognizer_entry = model.manifest["graphs"].get("recognizer_step")
        self._positions, self._mic_channels = model.resolve_array(array, channels)
        self._pending = np.zeros((len(self._mic_channels), 0), np.float32)
        self._channel_sums = np.zeros((len(self._mic_channels), 1))
        self._sample_count = 0
        self._utterances: dict[int, _Utterance] = {}
        self._state: Arrays | None = None
        self._pre_rolls: dict[int, deque[np.ndarray]] = {}

    def push(self, samples: Any) -> list[Update]:
        """Process `samples` (channel, sample), and return the resulting updates."""
        if len(samples := _load_samples(samples)) != self.channels:
            raise ValueError(f"audio: its shape is {samples.shape}. Push ({self.channels} channels, sample).")
        pending = np.concatenate([self._pending, samples[self._mic_channels]], 1)
        *chunks, self._pending = np.split(pending, range(self.chunk, pending.shape[1] + 1, self.chunk), 1)
        return [update for chunk in chunks for update in self._process_chunk(chunk)]

    def finish(self) -> list[Update]:
        """Flush the buffered audio, and return the remaining updates."""
        remainder = self._pending
        self._pending = remainder[:, :0]
        chunks = [remainder, self._pending][: math.ceil((remainder.shape[1] + self._timing["delay"]) / self.chunk)]
        return [update for chunk in chunks for update in self._process_chunk(chunk)] + self._close_utterances(
            list(self._utterances)
        )

    def _separate_chunk(self, chunk: np.ndarray) -> Arrays:
        """Subtract the cumulative mean as the DC offset, and run the front end."""
        self._channel_sums += chunk.sum(1, float, keepdims=True)
        self._sample_count += chunk.shape[1]
        centered = np.where(
            chunk.any(1, keepdims=True), chunk - self._channel_sums / max(self._sample_count, 1), 0
        ).astype(np.float32)
        waveform = np.pad(centered, [(0, 0), (0, self.chunk - chunk.shape[1])])
        channel_mask = np.ones((1, len(chunk)), bool)
        inputs = {"waveform": waveform[None], "positions": self._positions, "live": channel_mask}
        outputs, self._state = self.model.load_graph("front_step")(inputs, self._state)
        return outputs

    def _process_chunk(self, chunk: np.ndarray) -> list[Update]:
        updates = []
        start = self._sample_count - self._timing["delay"]
        outputs = self._separate_chunk(chunk)
        for slot, voice in enumerate(outputs["streams"][0]):
            is_active, azimuth = _get_slot_activity(outputs, slot)
            pre_roll = self._pre_rolls.setdefault(
                slot, deque(maxlen=1 + math.ceil(self._timing["lead_in"] / self.chunk))
            )
            pre_roll.append(voice)
            if is_active and slot not in self._utterances:
                pre_roll_start = start - (len(pre_roll) - 1) * self.chunk
                self._utterances[slot] = _Utterance(pre_roll_start, pre_roll_start, pre_roll_start, pre_roll_start)
            if utterance := self._utterances.get(slot):
                has_new_tokens = self._append_samples(utterance, np.concatenate(pre_roll))
                pre_roll.clear()
                if is_active:
                    utterance.last_active_time = utterance.end
                    utterance.azimuth = azimuth
                if has_new_tokens:
                    updates.append(self._make_update(slot, utterance, final=False))
        return updates + self._close_utterances(
            [slot for slot, utterance in self._utterances.items() if self._is_endpoint(utterance)]
        )

    def _append_samples(self, utterance: _Utterance, samples: np.ndarray, is_last: bool = False) -> bool:
        """Decode whole chunks, and with `is_last` the remainder too. Return whether there are new tokens."""
        utterance.end += len(samples)
        if self._recognizer_entry is None:
            return False
        pending = np.concatenate([utterance.pending, samples])
        chunk_samples = self._recognizer_entry["chunk"]
        ready, utterance.pending = np.split(
            pending, [len(pending) if is_last else len(pending) // chunk_samples * chunk_samples]
        )
        if not len(ready):
            return False
        outputs, utterance.state = self.model.load_graph("recognizer_step")({"voice": ready[None]}, utterance.state)
        if tokens := [token for token in outputs["tokens"][0].tolist() if token]:
            utterance.tokens += tokens
            utterance.last_token_time = utterance.end
        return bool(tokens)

    def _is_endpoint(self, utterance: _Utterance) -> bool:
        is_paused = utterance.end - utterance.last_active_time >= self._timing["pause"]
        is_long = utterance.end - utterance.start > self._timing["longest"]
        timeout = self._timing["pause" if is_long else "endpoint" if is_paused else "wordless"]
        return is_paused if self._recognizer_entry is None else utterance.end - utterance.last_token_time >= timeout

    def _close_utterances(self, slots: list[int]) -> list[Update]:
        for slot in slots:
            self._append_samples(self._utterances[slot], np.zeros(0, np.float32), is_last=True)
        updates = [self._make_update(slot, self._utterances.pop(slot), final=True) for slot in slots]
        return [update for update in updates if update.words or self._recognizer_entry is None]

    def _make_update(self, slot: int, utterance: _Utterance, final: bool) -> Update:
        start, end = (
            min(max(time, 0), self._sample_count) / SAMPLE_RATE
            for time in (utterance.start, utterance.last_active_time)
        )
        return Update(
            slot, round(start, 3), round(end, 3), utterance.azimuth, self.model.decode_tokens(utterance.tokens), final
        )


def _write_waveforms(talkers: Sequence[Talker], directory: Path, stem: str) -> None:
    """Write STEM.speakerN.wav. Nothing is written if one of those exists with other content."""
    contents = {}
    for index, talker in enumerate(talkers):
        path = directory / f"{stem}.speaker{index}.wav"
        buffer = io.BytesIO()
        soundfile.write(buffer, talker.waveform, SAMPLE_RATE, format="WAV")
        if not path.exists():
            contents[path] = buffer.getvalue()
        elif path.read_bytes() != buffer.getvalue():
            raise ValueError(f"{path}: exists with other content. Move or delete it, or choose another --out.")
    directory.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        path.write_bytes(content)


def _run_command(arguments: argparse.Namespace) -> None:
    model = Model()
    samples = _load_samples(arguments.audio)
    if arguments.stream:
        stream = model.stream(arguments.array, len(samples))
        for start in range(0, samples.shape[1], stream.chunk):
            for update in stream.push(samples[:, start : start + stream.chunk]):
                print(json.dumps(update._asdict()), flush=True)
        for update in stream.finish():
            print(json.dumps(update._asdict()))
        return
    talkers = model.transcribe(samples, arguments.array, arguments.towards)
    if arguments.out:
        _write_waveforms(talkers, arguments.out, arguments.audio.stem)
    for index, talker in enumerate(talkers):
        print(json.dumps({"speaker": f"speaker{index}", "azimuth": talker.azimuth, "words": talker.words}))


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints a line of JSON per talker, or with --stream per update.")
    parser.add_argument("audio", type=Path, help="a multichannel recording at 16 kHz")
    parser.add_argument("--array", help="a preset's name or a JSON file")
    parser.add_argument("--towards", type=float, nargs="+", help="azimuths in degrees, for a model without a localizer")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--out", type=Path, help="a directory for each talker's WAV")
    mode.add_argument("--stream", action="store_true", help="feed it in chunks, as if live")
    try:
        _run_command(parser.parse_args())
    except (ValueError, OSError, soundfile.LibsndfileError) as error:
        print(f"runner: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
