"""A model as plain data: the `model` section of a config, and the core of a bundle."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

import jointnet.extract
import jointnet.localize
import jointnet.recognize  # noqa: F401  (importing the stages registers their components)
from jointnet.layers.registry import COMPONENTS, Spec, get_context_parameters, lookup_component, resolve_component
from jointnet.spatial import Geometry, Stft
from jointnet.utils.errors import UserError
from jointnet.utils.validation import Settings

STAGES = ("filters", "localizer", "extractors", "recognizer")


def _keep_positions_only(array: Any) -> Geometry | None:
    return None if array is None else Geometry(positions=Geometry.of(array).positions)


class Description(Settings):
    """Any stage may be absent. Without extractors, the only stream is the reference channel."""

    stft: Stft = Stft()
    array: Annotated[Geometry | None, BeforeValidator(_keep_positions_only)] = None
    """The geometry of fixed-array networks: a preset, a JSON file or positions."""
    filters: list[Spec | str] = []
    localizer: Spec | str | None = None
    extractors: list[Spec | str] = []
    passes: Annotated[int, Field(ge=1, le=4)] = 1
    """Each further pass refines the filters and DOAs from the streams, and reruns all extractors but the first."""
    recognizer: Spec | str | None = None

    def requires_context(self, parameter: str) -> bool:
        """Return whether any component takes the context `parameter`, which is `tokenizer` or `array`."""
        resolved = self.resolved()
        for stage in STAGES:
            value = getattr(resolved, stage)
            for spec in value if isinstance(value, list) else [value]:
                if spec and parameter in get_context_parameters(COMPONENTS[stage.removesuffix("s")][spec["name"]]):
                    return True
        return False

    def resolved(self) -> "Description":
        """Return a copy that is validated against the components, with their defaults filled in."""
        stages: dict[str, Any] = {}
        for stage in STAGES:
            value = getattr(self, stage)
            kind = stage.removesuffix("s")
            if isinstance(value, list):
                stages[stage] = [
                    resolve_component(kind, spec, f"model.{stage}.{index}") for index, spec in enumerate(value)
                ]
            elif value is not None:
                stages[stage] = resolve_component(kind, value, f"model.{stage}")
        _check_extractor_chain(stages["extractors"])
        return self.model_copy(update=stages)


def _check_extractor_chain(extractors: list[Spec]) -> None:
    has_masks = False
    for index, spec in enumerate(extractors):
        extractor = lookup_component("extractor", spec["name"], "model.extractors")
        if extractor.needs_masks and not has_masks:
            raise UserError(f"model.extractors.{index}: '{spec['name']}' needs masks. Put 'mask_network' before it.")
        if extractor.needs_streams and index == 0:
            raise UserError(f"model.extractors.0: '{spec['name']}' works on streams. Put a beamformer before it.")
        has_masks |= extractor.gives_masks
