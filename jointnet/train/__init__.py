"""Training: the LightningModule and LightningDataModule, the losses, and a run from config to report."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jointnet.train.checkpoint_io import AtomicCheckpointIO
    from jointnet.train.data_module import JointDataModule
    from jointnet.train.module import JointModule

__all__ = ["AtomicCheckpointIO", "JointDataModule", "JointModule"]

_SUBMODULES = {"AtomicCheckpointIO": "checkpoint_io", "JointDataModule": "data_module", "JointModule": "module"}


def __getattr__(name: str) -> Any:
    """Import on first use: Lightning's import takes seconds, and commands that only read a config do not need it."""
    if name not in _SUBMODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_SUBMODULES[name]}"), name)
