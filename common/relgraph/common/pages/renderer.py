"""Renders a template to a self-contained HTML page in which user data is never interpreted as markup.

Templates escape every value. Scripts receive their data as JSON, and only create text nodes from it. As a second line
of defence, a content security policy allows only the page's own script and style sheet, identified by their hashes.
"""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

SHARED_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
MISSING_VALUE_TEXT = "\N{EN DASH}"
JSON_DECIMAL_COUNT = 4


def render_page(template_path: Path, *, allow_fetch: bool = False, **variables: Any) -> str:
    """Render a template that extends `base.html`.

    The template can use the files in its own directory and the shared ones. The page's scripts can send requests to
    its own origin only if `allow_fetch` is set.
    """
    loader = FileSystemLoader([template_path.parent, SHARED_TEMPLATE_DIRECTORY])
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )

    def concatenate_files(file_names: Sequence[str]) -> Markup:
        sources = [loader.get_source(environment, file_name)[0] for file_name in file_names]
        return Markup("\n".join(sources))

    environment.filters |= {
        "thousands": lambda value: f"{value:,}",
        "percent": lambda value: MISSING_VALUE_TEXT if value is None else f"{value:.1%}",
        "decimal": lambda value: MISSING_VALUE_TEXT if value is None else f"{value:,.3f}",
        "concatenate_files": concatenate_files,
        "csp_hash": _compute_csp_hash,
        "script_json": _encode_script_json,
    }
    template = environment.get_template(template_path.name)
    return template.render({"allow_fetch": allow_fetch, "data": None} | variables)


def write_page(template_path: Path, output_path: Path, **variables: Any) -> None:
    # Python decodes a file name that is not UTF-8 to lone surrogates, which cannot be encoded.
    output_path.write_text(render_page(template_path, **variables), encoding="utf-8", errors="replace")


def to_json_numbers(values: np.ndarray) -> list[float | None]:
    """Round `values` to keep a page's JSON small, and replace non-finite values with None."""
    rounded_values = values.astype(np.float64).round(JSON_DECIMAL_COUNT)
    return np.where(np.isfinite(values), rounded_values, np.array(None)).tolist()


def _compute_csp_hash(source: str) -> Markup:
    digest = hashlib.sha256(source.encode()).digest()
    return Markup(f"'sha256-{base64.b64encode(digest).decode()}'")


def _encode_script_json(data: object) -> Markup:
    """Escape every "<", so that no string in `data` can close the enclosing script element."""
    text = json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return Markup(text.replace("<", "\\u003c"))
