"""The benchmark's checks that both sides compute the same result, and the step counts. Nothing is timed."""

import json
import subprocess
import sys
from importlib import import_module

import pytest
import torch

from tests.helpers import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rooms", "mvdr", "srp", "wpe", "transducer", "conformer"])
def test_row_output_matches_peers(name, monkeypatch):
    def compute_output(contender):
        torch.manual_seed(0)
        return contender(torch.device("cpu")).compute_output()

    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    row = import_module("rows").ROWS[name]
    actual = compute_output(row.jointnet)
    peers = sorted(row.peers.keys() - {"Asteroid"})  # Asteroid needs a separate environment.
    assert [row.compare_outputs(peer, actual, compute_output(row.peers[peer])) for peer in peers]


@pytest.mark.slow
def test_step_counts_meet_their_targets(tmp_path):
    path = tmp_path / "counts.json"
    subprocess.run([sys.executable, ROOT / "benchmarks" / "step_counts.py", "--json", path], check=True)
    counts = json.loads(path.read_text())
    assert 0 < counts["batch_shapes"] <= 32
    assert 0 < counts["aten_calls"] <= 4000
    assert 0 < counts["graphs"] <= 12
