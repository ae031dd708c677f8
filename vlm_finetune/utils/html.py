"""Renders the HTML pages of the commands. Users' text is always escaped, so it stays text."""

import html
import json
from base64 import b64encode
from hashlib import sha256
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


def render_template(package: str, template: str, /, **values: Any) -> str:
    """Fill the Jinja template that lies in `package` with `values`. A name that has no value raises an error.

    Every template can include `page.css`.
    """
    loader = ChoiceLoader([PackageLoader(package, "."), PackageLoader(__package__, ".")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.policies |= {"json.dumps_function": _json_for_browsers, "json.dumps_kwargs": {}}
    return environment.get_template(template).render(**values)


def script_hash(script: str) -> str:
    """Return the base64 SHA-256 of an inline script, by which a Content-Security-Policy allows that script alone."""
    return b64encode(sha256(script.encode()).digest()).decode()


def in_iframe(page: str, title: str) -> str:
    """Wrap a page in an iframe for a notebook, so that their styles and scripts stay apart."""
    style = "width: 100%; height: 44rem; border: 0; background: Canvas"
    return f'<iframe title="{title}" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _json_for_browsers(value: Any) -> str:
    """Return compact JSON with null for NaN, which a browser cannot parse. A diverged model's loss can be NaN."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), separators=(",", ":"))
