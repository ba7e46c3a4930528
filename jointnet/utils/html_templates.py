"""Self-contained HTML pages from Jinja templates, with all values escaped."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#444444"]


def render_page(template: str, **values: Any) -> str:
    """Render `template`, a path relative to the package. The template function `embed` is `encode_data_uri`."""
    environment = Environment(loader=PackageLoader("jointnet", "."), autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template).render(embed=encode_data_uri, **values)


def encode_data_uri(content: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
