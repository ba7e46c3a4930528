"""Atomic checkpoint writes for Lightning."""

import io
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from jointnet.io.atomic_write import make_directory, write_bytes


class AtomicCheckpointIO(TorchCheckpointIO):
    """A Trainer plugin that replaces a local checkpoint only after the new one is completely on disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()  # Writing to a file, torch.save reports a full disk as a RuntimeError without the cause.
        torch.save(checkpoint, buffer)
        make_directory(Path(path).parent)
        write_bytes(Path(path), buffer.getvalue())
