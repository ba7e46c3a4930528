"""The two Python environments of a benchmark, and a worker process in each. Needs only the standard library."""

import os
import pickle
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
ROOT = BENCHMARK_DIRECTORY.parent
PEER_MODULES = ["asteroid", "espnet2", "nara_wpe", "pyroomacoustics", "speechbrain", "torchrir"]
PEER_REQUIREMENTS = ["asteroid", "nara-wpe", "pyroomacoustics", "requests", "setuptools<81", "speechbrain", "torchrir"]
ESPNET_REQUIREMENTS = ["espnet==202511", "configargparse", "humanfriendly", "opt-einsum", "torch-complex", "typeguard"]
"""ESPnet and what its benchmarked modules import. They are installed without dependencies, which pin old libraries."""
PRINT_SITE_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"


def ensure_project_environment() -> Path:
    """Return this interpreter if it has jointnet's dependencies, and otherwise that of the project's .venv."""
    if all(find_spec(name) for name in ("torchaudio", "lhotse", "pytorch_lightning", "pyroomacoustics")):
        return Path(sys.executable)
    subprocess.run(["make", "install"], cwd=ROOT, check=True, stdout=sys.stderr)
    return ROOT / ".venv" / "bin" / "python"


def _get_site_packages(python: Path) -> str:
    return subprocess.check_output([python, "-c", PRINT_SITE_PACKAGES], text=True).strip()


def ensure_peer_environment(project_python: Path) -> Path:
    """Return this interpreter if it has every peer, and otherwise that of an environment layered over the project's.

    That environment shares torch, and isolates Asteroid's old pins.
    """
    if project_python == Path(sys.executable) and all(find_spec(name) for name in PEER_MODULES):
        return project_python
    directory = ROOT / ".venv-peers"
    python = directory / "bin" / "python"
    stamp_path = directory / "installed.txt"
    project_packages = _get_site_packages(project_python)
    expected_stamp = "\n".join([project_packages, *PEER_REQUIREMENTS, *ESPNET_REQUIREMENTS])
    if not (stamp_path.exists() and stamp_path.read_text() == expected_stamp):
        subprocess.run([project_python, "-m", "venv", "--clear", directory], check=True)
        (Path(_get_site_packages(python)) / "project.pth").write_text(f"{project_packages}\n")
        for arguments in (PEER_REQUIREMENTS, ["--no-deps", *ESPNET_REQUIREMENTS]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True, stdout=sys.stderr)
        stamp_path.write_text(expected_stamp)
    return python


class Worker:
    """Calls the methods of `worker.Benchmark` in another process, over its pipes."""

    def __init__(self, python: Path, device: str, thread_count: int) -> None:
        variables = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PRA_NUM_THREADS"], str(thread_count))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self._process = subprocess.Popen(
            [python, BENCHMARK_DIRECTORY / "worker.py", device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables,
        )

    def call(self, *request: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            raise SystemExit(f"The benchmark failed in {request[:3]}; the traceback is above.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
