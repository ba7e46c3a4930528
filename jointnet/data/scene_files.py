"""Writing simulated scenes: the mixtures, their arrays, each talker's target, and manifests with the labels."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from lhotse import CutSet
from lhotse.cut import Cut

from jointnet.data.clips import read_cuts
from jointnet.data.manifests import CUTS_FILENAME, MANIFEST_FILENAMES, Turn, make_cut, make_recording, write_manifests
from jointnet.data.scenes import Scene, Scenes
from jointnet.io.atomic_write import make_directory, write_json
from jointnet.io.audio import SAMPLE_RATE, write_audio
from jointnet.io.audio_decoder import AudioInfo
from jointnet.io.outputs import OutputSet
from jointnet.spatial import Geometry
from jointnet.spatial.angles import to_degrees
from jointnet.utils.errors import UserError
from jointnet.utils.progress import track_progress


def _write_scene(scenes: Scenes, scene: Scene, staging_directory: Path, output_directory: Path) -> Cut:
    """Write one scene's files to `staging_directory`. The cut refers to them in `output_directory`."""
    batch = scenes.load([scene]).to(torch.device("cpu"))
    assert batch.labels.targets is not None
    acoustics = scene.acoustics
    array_fields = {} if acoustics.geometry is None else acoustics.geometry.model_dump(include={"sectors", "sofa"})
    geometry = Geometry.of({"positions": acoustics.positions.round(6).tolist(), **array_fields})
    write_audio(staging_directory / f"{scene.name}.wav", batch.waveform[0])
    write_json(staging_directory / f"{scene.name}.array.json", geometry.model_dump(exclude_none=True))
    turns = []
    for talker, turn in enumerate(scene.turns):
        target = f"targets/{scene.name}.{talker}.wav"
        write_audio(staging_directory / target, batch.labels.targets[0, talker])
        azimuth = to_degrees(scene.azimuth[talker])
        elevation = round(math.degrees(acoustics.elevation[talker]), 2)
        # A single DOA would be a wrong label for a moving talker.
        doa = {} if acoustics.walking_speeds[talker] else {"azimuth": azimuth, "elevation": elevation}
        for clip, span in zip(turn.clips, turn.spans, strict=True):
            turns.append(Turn(clip.talkers[0].speaker, *span, clip.talkers[0].text, target=target, **doa))
    info = AudioInfo(batch.waveform.shape[1], batch.waveform.shape[2], SAMPLE_RATE)
    recording = make_recording(scene.name, output_directory / f"{scene.name}.wav", info)
    cut = make_cut(scene.name, recording, turns, geometry, whole=True)
    if not acoustics.measured:
        cut.custom["rt60"] = round(acoustics.rt60, 3)
    cut.custom["snr"] = round(acoustics.snr, 2)
    return cut


def _list_legacy_scene_names(scenes: Scenes, directory: Path) -> set[str]:
    """The names in the directory's manifest, if it lists the first scenes of `scenes` and nothing else."""
    try:
        cuts = read_cuts(directory / CUTS_FILENAME)
    except UserError:
        return set()
    for index, cut in enumerate(cuts):
        scene = scenes.sample_scene(index)
        expected_texts = [clip.talkers[0].text for turn in scene.turns for clip in turn.clips]
        is_same_scene = cut.id == scene.name and (cut.custom or {}).get("snr") == round(scene.acoustics.snr, 2)
        if not is_same_scene or [supervision.text for supervision in cut.supervisions] != expected_texts:
            return set()
    return {cut.id for cut in cuts}


def write_scenes(scenes: Scenes, scene_count: int, directory: Path, inputs: Sequence[str | Path]) -> None:
    """Write the first `scene_count` scenes. Only an earlier result for the same `inputs` is replaced."""
    list_legacy_names = cache(lambda: _list_legacy_scene_names(scenes, directory))

    def is_legacy_output(path: Path) -> bool:
        names = list_legacy_names()
        return bool(names) and (path.name in MANIFEST_FILENAMES or path.name.partition(".")[0] in names)

    stem = scenes.split + "[0-9]" * 6
    patterns = [f"{stem}.wav", f"{stem}.array.json", f"targets/{stem}.[0-9].wav", *MANIFEST_FILENAMES]
    outputs = OutputSet(directory, "simulate", [scenes.split, *inputs], patterns, is_legacy_output)
    with outputs.stage() as staging_directory:
        make_directory(staging_directory / "targets")
        cuts = [
            _write_scene(scenes, scenes.sample_scene(index), staging_directory, directory.resolve())
            for index in track_progress(range(scene_count), "Simulating")
        ]
        write_manifests(CutSet.from_cuts(cuts), staging_directory)
