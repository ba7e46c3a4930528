"""recipes/baselines/cascade.py on one short scene."""

import json
import runpy
import sys

import fast_bss_eval
import numpy as np
import pytest
import soundfile as sf
import torch

from tests.helpers import ROOT, SQUARE, load_speech, simulate_anechoic


def test_cascade_separates_and_localizes_two_talkers(tmp_path, monkeypatch):
    dry_speech = np.stack([load_speech(voice, 4) for voice in range(2)])
    mixture, _ = simulate_anechoic([40, 200], SQUARE, noise=0.05, sources=dry_speech)
    sf.write(tmp_path / "scene.wav", 0.03 * mixture.T, 16000)
    for index, waveform in enumerate(dry_speech):
        sf.write(tmp_path / f"dry{index}.wav", 0.03 * waveform, 16000)
    (tmp_path / "scene.array.json").write_text(json.dumps({"positions": SQUARE.tolist()}))
    (tmp_path / "truth.json").write_text(
        json.dumps([{"id": "scene", "talkers": [{"dry": "dry0.wav"}, {"dry": "dry1.wav"}]}])
    )
    monkeypatch.setattr(sys, "argv", ["cascade", str(tmp_path), "--out", str(tmp_path / "answers")])
    runpy.run_path(str(ROOT / "recipes" / "baselines" / "cascade.py"), run_name="__main__")

    segments = json.loads((tmp_path / "answers" / "scene.json").read_text())
    assert sorted(segment["azimuth"] for segment in segments) == pytest.approx([40, 200], abs=5)
    streams = np.stack([sf.read(tmp_path / "answers" / segment["audio"])[0] for segment in segments])
    sdr = -fast_bss_eval.sdr_loss(torch.tensor(streams), torch.tensor(dry_speech))
    assert sdr.min() > 5  # The mixture has 0 dB.
