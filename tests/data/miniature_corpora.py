"""Synthetic miniatures of the corpora, with the layouts, formats and irregularities of the originals."""

import json
from typing import NamedTuple
from xml.sax.saxutils import escape

import numpy as np
import soundfile as sf
import torch

from jointnet.data.clips import Clip, load_clips
from jointnet.simulate import SceneSettings, render_scenes, sample_acoustics
from jointnet.spatial import Geometry

SAMPLE_RATE = 16000
SESSION_SECONDS = 7.0


class Utterance(NamedTuple):
    talker_index: int
    start: float
    clip: Clip

    @property
    def end(self):
        return self.start + self.clip.seconds

    @property
    def text(self):
        return self.clip.talkers[0].text


class Conversation:
    """Three short utterances from a table: talker 0 alone, and then talkers 1 and 0 overlapping."""

    def __init__(self, table):
        clips = [clip for clip in load_clips([table]) if clip.seconds < 2.45]
        clips.sort(key=lambda clip: -len(clip.talkers[0].text))
        first_talker_clips = [clip for clip in clips if clip.talkers[0].speaker == clips[0].talkers[0].speaker]
        second_talker_clip = next(clip for clip in clips if clip not in first_talker_clips)
        self.utterances = [
            Utterance(0, 0.3, first_talker_clips[0]),
            Utterance(1, 3.2, second_talker_clip),
            Utterance(0, 3.2 + second_talker_clip.seconds / 2, first_talker_clips[1]),
        ]
        self.texts = [utterance.text for utterance in self.utterances]
        self.word_count = sum(len(text.split()) for text in self.texts)

    def render_mixture(self, array, seed=0, utterance_count=3, **overrides):
        """Return the (mic, sample) mixture of the first `utterance_count` utterances in a simulated room."""
        talker_count = min(utterance_count, 2)
        seconds = SESSION_SECONDS if utterance_count > 1 else self.utterances[0].end + 0.3
        sample_count = round(seconds * SAMPLE_RATE)
        settings = SceneSettings(**{"talkers": talker_count, "rt60": 0.25, "snr": 25, "min_gap": 60} | overrides)
        scene = sample_acoustics(np.random.default_rng(seed), settings, Geometry.of(array).tensor().numpy())
        sources = torch.zeros(1, talker_count, sample_count)
        for talker_index, start, clip in self.utterances[:utterance_count]:
            waveform = clip.read()[0]
            offset = round(start * SAMPLE_RATE)
            sources[0, talker_index, offset : offset + len(waveform)] = waveform / waveform.std()
        return render_scenes([scene], sources, torch.tensor([sample_count]))[0][0].numpy()


def _write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    else:
        sf.write(path, content.T, SAMPLE_RATE)


def write_libricss(root, conversation):
    """Sessions 0 and 1 of three conditions. 0S and 0L have the same overlap ratio in their names."""
    directory_infixes = {"0S": "0.0_sil0.1_0.5", "0L": "0.0_sil2.9_3.0", "OV40": "40.0_sil0.1_1.0"}
    transcript = "start_time\tend_time\tspeaker\tutterance_id\ttranscription\n"
    for utterance in conversation.utterances:
        speaker = f"900{utterance.talker_index}"
        transcript += f"{utterance.start:f}\t{utterance.end:f}\t{speaker}\t{speaker}-1-0001\t{utterance.text.upper()}\n"
    for seed, (condition, infix) in enumerate(directory_infixes.items()):
        mixture = conversation.render_mixture("libricss", seed)
        for session_index in (0, 1):
            directory = root / "for_release" / condition / f"overlap_ratio_{infix}_session{session_index}_actual0.0"
            _write_file(directory / "record" / "raw_recording.wav", mixture)
            _write_file(directory / "clean" / "mix.wav", np.zeros(160))
            _write_file(directory / "transcription" / "meeting_info.txt", transcript)


def write_chime4(root, conversation):
    """The headset (CH0) holds a tone and CH2 noise, so that reading either is detected. CH3 is faulty on the bus."""
    data_directory = root / "CHiME3" / "data"
    text = conversation.texts[0]
    _write_file(data_directory / "WSJ0" / "si_tr_s" / "011" / "011c0200.dot", f"\\%{text} [loud_breath] (011c0201)\n")
    mixtures = {}
    for seed, environment in enumerate(("bus", "caf", "ped", "str")):
        mixture = conversation.render_mixture("chime4", seed, 1, distance=[0.05, 0.15], height=[0.25, 0.4], snr=15)
        mixture[1] = 0.1 * np.random.default_rng(0).normal(size=mixture.shape[1])
        mixtures[environment] = mixture
    mixtures["bus"][2] *= 0.01
    for part_name in ("tr05_real", "tr05_simu", "dt05_real"):
        transcript = ""
        for environment, mixture in mixtures.items():
            name = f"{'011' if 'simu' in part_name else 'F09'}_011C0201_{environment.upper()}"
            directory = data_directory / "audio" / "16kHz" / "isolated" / part_name.replace("_", f"_{environment}_")
            headset = 0.9 * np.sin(np.arange(mixture.shape[1] + 999))
            for channel, waveform in enumerate([headset, *mixture]):
                _write_file(directory / f"{name}.CH{channel}.wav", waveform)
            transcript += f"[door_slam>] ~ {text.capitalize()} . ({name})\n"
        if "simu" not in part_name:
            _write_file(data_directory / "transcriptions" / f"{part_name}.dot_all", transcript)


def _make_chime6_entry(session_name, speaker, start, end, words):
    """S09 has times in seconds, as chime-utils writes them. The other sessions have clock strings."""
    time_format = "{:.3f}" if session_name == "S09" else "00:00:{:06.3f}"
    times = {"start_time": time_format.format(start), "end_time": time_format.format(end)}
    return {"session_id": session_name, "words": words} | times | ({"speaker": speaker} if speaker else {})


def write_chime6(root, conversation):
    """All of dev and eval, and S19 of train. U04 is the nearest device, U06 stops early, and CH2 is 50 ms short."""
    far_mixture = conversation.render_mixture("kinect", 1, rt60=0.7, snr=5, distance=2.4)
    mixtures = dict.fromkeys(("U01", "U02", "U03", "U05"), far_mixture)
    mixtures["U04"] = conversation.render_mixture("kinect", 2, distance=1)
    mixtures["U06"] = far_mixture[:, :48000]
    for name, part_name in {"S02": "dev", "S09": "dev", "S01": "eval", "S21": "eval", "S19": "train"}.items():
        directory = root / f"CHiME6_{part_name}" / "CHiME6" / "audio" / part_name
        for device_name, mixture in mixtures.items():
            if f"{name}_{device_name}" in ("S09_U05", "S01_U03"):
                continue
            for channel, waveform in enumerate(mixture, 1):
                path = directory / f"{name}_{device_name}.CH{channel}.wav"
                _write_file(path, waveform[:-800] if channel == 2 else waveform)
        _write_file(directory / f"{name}_P05.wav", np.zeros((2, 160)))
        annotations = [
            (f"P0{5 + utterance.talker_index}", utterance.start, utterance.end, f'"{utterance.text}", [laughs]')
            for utterance in conversation.utterances
        ]
        annotations += [("P05", 6.9, 6.7, "Backwards."), (None, 6.8, 6.9, "No one."), ("P06", 6.9, 7, "[redacted]")]
        entries = [_make_chime6_entry(name, *annotation) for annotation in annotations]
        _write_file(root / "CHiME6_transcriptions" / "transcriptions" / part_name / f"{name}.json", json.dumps(entries))


def _write_ami_annotations(directory, stem, utterances):
    """An utterance's first word starts before its segment, and its other words have no times."""
    segments = ""
    words = ""
    for utterance in utterances:
        segments += f'<segment transcriber_start="{utterance.start:.3f}" transcriber_end="{utterance.end:.3f}"/>'
        for index, word in enumerate(utterance.text.split()):
            times = f' starttime="{utterance.start - 0.2:.2f}" endtime="{utterance.start + 0.1:.2f}"'
            words += f"<w{times if index == 0 else ''}>{escape(word.capitalize())}</w>"
        words += f'<w starttime="{utterance.end:.2f}" endtime="{utterance.end:.2f}" punc="true">.</w>'
        words += '<vocalsound type="laugh"/>'
    _write_file(directory / "segments" / f"{stem}.segments.xml", f"<root>{segments}</root>")
    _write_file(directory / "words" / f"{stem}.words.xml", f"<root>{words}</root>")


def write_ami(root, conversation):
    """One training and one test meeting, whose Array2 has 8 and 4 channels. Each array's third file is stereo."""
    annotation_directory = root / "ami_public_manual_1.6.2"
    array1 = conversation.render_mixture("ami")
    array2 = conversation.render_mixture("ami", 1, snr=0)
    meetings = ""
    for meeting, array2_mic_count in [("TS3005a", 8), ("ES2004a", 4)]:
        directory = root / "wav_db" / meeting / "audio"
        for array_name, mixture in {"Array1": array1, "Array2": array2[:array2_mic_count]}.items():
            for channel, waveform in enumerate(mixture, 1):
                content = np.stack([waveform, 0 * waveform]) if channel == 3 else waveform
                _write_file(directory / f"{meeting}.{array_name}-0{channel}.wav", content)
        _write_file(directory / f"{meeting}.Headset-0.wav", np.zeros(160))
        speakers = ""
        for index, agent in enumerate("AB"):
            speakers += f'<speaker nxt_agent="{agent}" global_name="FEE00{index}" channel="{index}"/>'
            utterances = [utterance for utterance in conversation.utterances if utterance.talker_index == index]
            _write_ami_annotations(annotation_directory, f"{meeting}.{agent}", utterances)
        meetings += f'<meeting observation="{meeting}">{speakers}</meeting>'
    _write_file(annotation_directory / "corpusResources" / "meetings.xml", f"<root>{meetings}</root>")


WRITERS = {"libricss": write_libricss, "chime4": write_chime4, "chime6": write_chime6, "ami": write_ami}
