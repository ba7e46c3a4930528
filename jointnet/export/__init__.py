"""Models as ONNX graphs, traced from their own forward passes. This needs the `onnx` extra."""

from jointnet.export.directory import export_onnx

__all__ = ["export_onnx"]
