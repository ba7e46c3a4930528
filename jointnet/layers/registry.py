"""The registry of component names that configs and bundles refer to.

A component is specified as plain data, `{"name": ..., parameter: value, ...}`, which is validated against its
constructor's signature. Keyword-only parameters are not settings: the model supplies them as context.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic import create_model

from jointnet.utils.errors import UserError, suggest_closest_name
from jointnet.utils.validation import Settings, validate

C = TypeVar("C", bound=Callable[..., Any])
Spec = dict[str, Any]

COMPONENTS: dict[str, dict[str, Any]] = defaultdict(dict)


def register(kind: str, name: str) -> Callable[[C], C]:
    """Register a `filter`, `localizer`, `extractor`, `recognizer`, `head` or `loss` under `name`."""

    def decorator(component: C) -> C:
        existing = COMPONENTS[kind].get(name, component)
        if (existing.__module__, existing.__qualname__) != (component.__module__, component.__qualname__):
            raise UserError(f"{kind} '{name}' is already registered by {existing.__module__}. Choose another name.")
        COMPONENTS[kind][name] = component
        return component

    return decorator


def lookup_component(kind: str, name: Any, config_key: str) -> Any:
    """Return a registered component. `config_key` prefixes the error message."""
    if not isinstance(name, str) or name not in COMPONENTS[kind]:
        raise UserError(f"{config_key}: no {kind} is named '{name}'. {suggest_closest_name(name, COMPONENTS[kind])}")
    return COMPONENTS[kind][name]


def _get_parameters(component: Any, parameter_kind: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(component.__init__).parameters.values()
    return [parameter for parameter in parameters if parameter.kind == parameter_kind]


@cache
def _make_settings_class(component: Any) -> type[Settings]:
    fields: dict[str, Any] = {
        parameter.name: (
            Any if parameter.annotation is parameter.empty else parameter.annotation,
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for parameter in _get_parameters(component, inspect.Parameter.POSITIONAL_OR_KEYWORD)[1:]
    }
    return create_model(component.__name__, __base__=Settings, __module__=component.__module__, **fields)


def _validate_spec(kind: str, spec: Spec | str, config_key: str) -> tuple[str, Settings]:
    arguments = {"name": spec} if isinstance(spec, str) else dict(spec)
    name = arguments.pop("name", "")
    settings_class = _make_settings_class(lookup_component(kind, name, config_key))
    return name, validate(settings_class, arguments, prefix=config_key)


def resolve_component(kind: str, spec: Spec | str, config_key: str) -> Spec:
    """Validate `spec` and fill in every default, so that a stored spec is unaffected by later changes of defaults."""
    name, settings = _validate_spec(kind, spec, config_key)
    return {"name": name, **settings.model_dump(mode="json")}


def get_context_parameters(component: Any) -> set[str]:
    """Return the names of the constructor's keyword-only parameters, which the model supplies."""
    return {parameter.name for parameter in _get_parameters(component, inspect.Parameter.KEYWORD_ONLY)}


def build_component(kind: str, spec: Spec | str, **context: Any) -> Any:
    """Construct a component from its settings and from the items of `context` that it declares as keyword-only."""
    name, settings = _validate_spec(kind, spec, kind)
    component = COMPONENTS[kind][name]
    context_names = get_context_parameters(component)
    return component(**dict(settings), **{key: value for key, value in context.items() if key in context_names})
