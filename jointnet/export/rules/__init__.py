"""What each torch call becomes in ONNX. Importing these modules fills the tracer's tables."""

from jointnet.export.rules import (  # noqa: F401
    algebra,
    arithmetic,
    complex_numbers,
    flow,
    indexing,
    networks,
    reductions,
    shapes,
)
