"""Score every localizer for any array on simulated rooms and real recordings, and write LOCALIZERS.md.

It first trains `masked_srp` and `ipdnet` on a small budget. Run again, it resumes.
"""

import argparse
import json
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

import jointnet
from jointnet.inference.recording import open_recording
from jointnet.model import JointModel, select_active_slots
from jointnet.spatial import Array, Directions
from jointnet.utils.job_queue import run_job_queues
from jointnet.utils.progress import track

HERE = Path(__file__).parent
SEARCHES = ["gcc_phat", "srp_phat", "svd_phat", "capon", "music", "gevd_music", "gsvd_music", "tops", "duet"]
LEARNED = ["masked_srp", "ipdnet"]
RECORDINGS = {
    "respeaker4/two_sources.wav": [0, 225],
    "respeaker4/three_sources.wav": [0, 90, 315],
    "kinect4/talker.CH?.wav": [75],
}
PAGE = """# Localizers

Written by `python recipes/baselines/localizers.py ROOMS RECORDINGS READ_SPEECH NOISE`. Each row is the localizer of
that [shipped config](../../docs/localizers.md) with its defaults, none of them chosen on this data. The localizers of
the published systems serve one array each, and are [compared apart](../systems/README.md).

`masked_srp` and `ipdnet` are trained for {steps} steps of [16 s of scenes](localizers.yaml) on random arrays, from the
[any-array recipe's](../any_array/README.md) speech and noise. The default 500 steps take 2 to 3 CPU-minutes each.
`any_array` is the shipped model's far longer trained
localizer, without the second pass that its [model card](../../checkpoints/any_array/README.md) includes.

## Rooms

{scenes} scenes of overlapping LibriSpeech `test-other` talkers, simulated by pyroomacoustics on rings of 7 and of 4
microphones, as that model card describes. A localizer is told how many talkers there are, and its angles are matched
to theirs one to one; the error is the mean over all talkers. Only for "counted right" does it count by itself. WPE is
the shipped model's.

| Localizer | Error | Within 10° | Counted right | After WPE: error | Within 10° | Counted right |
|---|--:|--:|--:|--:|--:|--:|
{rooms}

## Real recordings

The azimuths found without WPE when told the count, and in brackets how many talkers the localizer counts by itself. The
labels are their [authors'](../../docs/development.md), and good to about 10°. The error is the mean over all of them.

| Localizer | {labels} | Error |
|---|---|---|---|--:|
{recordings}
"""


class Scene(NamedTuple):
    waveform: Tensor
    array: Array
    degrees: list[float]


class Answer(NamedTuple):
    degrees: np.ndarray
    errors: np.ndarray
    """Both in the order of the scene's talkers."""
    count: int


def read(files: list[Path], array: Path | None, degrees: list[float]) -> Scene:
    recording = open_recording(files, array)
    return Scene(recording.read(range(recording.samples))[None], recording.array(recording.windows[0]), degrees)


def rooms(folder: Path) -> Iterator[Scene]:
    for scene in track(json.loads((folder / "truth.json").read_text()), "Rooms"):
        yield read([folder / f"{scene['id']}.wav"], None, [talker["azimuth"] for talker in scene["talkers"]])


def answer(model: JointModel, scene: Scene) -> Answer:
    slots: Directions = model.localizer(model.mixture(scene.waveform, scene.array))[0]
    found = select_active_slots(slots, len(scene.degrees)).azimuth[..., 0]
    gaps = (
        scene.array.compute_angular_distance(torch.tensor(scene.degrees).deg2rad()[None, :, None], found[:, None])[0]
        .rad2deg()
        .numpy()
    )
    talkers, matched = linear_sum_assignment(gaps)
    return Answer(
        found[0].rad2deg().numpy()[matched], gaps[talkers, matched], int((slots.max_activity_logit > 0).sum())
    )


def summary(answers: list[Answer]) -> str:
    errors, counted = np.concatenate([each.errors for each in answers]), [a.count == len(a.errors) for a in answers]
    return f"{errors.mean():.1f}° | {np.mean(errors <= 10):.0%} | {np.mean(counted):.0%}"


def listed(degrees: list[float] | np.ndarray) -> str:
    return ", ".join(f"{round(each) % 360}°" for each in degrees)


def room_rows(models: dict[str, JointModel], folder: Path) -> tuple[list[str], int]:
    shipped, answers = models["any_array"], {name: ([], []) for name in models}
    for scene in rooms(folder):
        dry = scene._replace(waveform=shipped.filters[0](shipped.mixture(scene.waveform, scene.array))[0].waveform)
        for name, (plain, dried) in answers.items():
            plain.append(answer(models[name], scene))
            dried.append(answer(models[name], dry))
    rows = [f"| `{name}` | {summary(plain)} | {summary(dried)} |" for name, (plain, dried) in answers.items()]
    return rows, len(answers["any_array"][0])


def recording_rows(models: dict[str, JointModel], folder: Path) -> Iterator[str]:
    scenes = [
        read(sorted(folder.glob(files)), (folder / files).with_name("array.json"), degrees)
        for files, degrees in RECORDINGS.items()
    ]
    for name, model in models.items():
        answers = [answer(model, scene) for scene in scenes]
        cells = " | ".join(f"{listed(each.degrees)} ({each.count})" for each in answers)
        yield f"| `{name}` | {cells} | {np.concatenate([each.errors for each in answers]).mean():.1f}° |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other --key=value options go to both trainings.")
    parser.add_argument("rooms", type=Path, help="ID.wav and ID.array.json per scene, and truth.json")
    parser.add_argument("recordings", type=Path, help="the folder with respeaker4/ and kinect4/")
    parser.add_argument("speech", type=Path, help="the folder with transcribed.csv and untranscribed.csv")
    parser.add_argument("noise", type=Path, help="a folder of noise recordings")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--out", type=Path, default=Path("runs/localizers"))
    arguments, overrides = parser.parse_known_args()
    out = arguments.out
    for needed in (arguments.rooms / "truth.json", arguments.recordings / "kinect4"):
        if not needed.exists():
            parser.error(f"{needed} is missing.")
    runpy.run_path(str(HERE.parent / "any_array" / "tables.py"))["write_tables"](arguments.speech, out)
    data = [
        f"--data.train={out / 'pieces.csv'}",
        f"--data.valid={out / 'valid.csv'}",
        f"--data.noise={arguments.noise}",
    ]
    options = [str(HERE / "localizers.yaml"), *data, f"--trainer.max_steps={arguments.steps}", *overrides]
    run_job_queues(*([["-m", "jointnet", "train", name, *options, f"--out={out / name}"]] for name in LEARNED))
    models = {
        name: jointnet.load(out / name if name in LEARNED else name) for name in [*SEARCHES, *LEARNED, "any_array"]
    }
    with torch.no_grad():
        rows, scenes = room_rows(models, arguments.rooms)
        real = list(recording_rows(models, arguments.recordings))
    labels = " | ".join(f"`{Path(files).parent}`: {listed(degrees)}" for files, degrees in RECORDINGS.items())
    page = PAGE.format(
        steps=arguments.steps, scenes=scenes, rooms="\n".join(rows), labels=labels, recordings="\n".join(real)
    )
    (out / "LOCALIZERS.md").write_text(page, encoding="utf-8")
    print(*rows, *real, sep="\n")


if __name__ == "__main__":
    main()
