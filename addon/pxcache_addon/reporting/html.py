"""The Jinja environment of every page that pxcache draws."""

from functools import cache

import jinja2

from pxcache_addon.reporting import numbers
from pxcache_addon.reporting.escaping import escape_control_lines


@cache
def environment(package: str) -> jinja2.Environment:
    """Return the environment for the folder `templates` of a package.

    Its templates can import the shared macros of `table.html` and `chart.html`. Every value is shown as text.
    """
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader("pxcache_addon.reporting")]),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters["commas"] = "{:,}".format
    templates.filters["counted"] = numbers.counted
    templates.filters["moment"] = numbers.moment
    templates.filters["dollars"] = numbers.dollars
    templates.filters["percent"] = numbers.percent
    templates.filters["tokens"] = numbers.tokens
    return templates


def _visible(value: object) -> object:
    """Escape the characters that would hide or reorder text. Jinja itself escapes the markup."""
    if type(value) is str:
        return escape_control_lines(value)
    return value
