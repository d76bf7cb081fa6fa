"""Rewrite the tables at the end of docs/options.md from the options' declarations."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from pxcache_addon.proxy.options import OWN_OPTIONS, PREFIX
from pxcache_core.steps.settings import GROUPS, OPTIONS, PROFILES, Settings

PAGE = Path(__file__).resolve().parents[1] / "docs" / "options.md"

_MARK = "<!-- scripts/document_options.py writes the rest of this page. -->\n"


def current_page() -> str:
    own = [(f"`{PREFIX}{o.name}`", _shown(o.default, ("false", "true")), o.metadata["summary"]) for o in OWN_OPTIONS]
    sections = [_section("The proxy", ("Option", "Default", "Meaning"), own)]
    rows: dict[str, list[Sequence[str]]] = {}
    for option in OPTIONS:
        heading = GROUPS[option.name].heading
        defaults = (_shown(Settings.of(profile).value(option.name), ("off", "on")) for profile in PROFILES)
        rows.setdefault(heading, []).append((f"`{PREFIX}{option.name}`", *defaults, option.metadata["summary"]))
    sections += [_section(heading, ("Option", *PROFILES, "Meaning"), rows[heading]) for heading in rows]
    return PAGE.read_text(encoding="utf-8").partition(_MARK)[0] + _MARK + "".join(sections)


def _shown(value: object, switch: tuple[str, str]) -> str:
    if value is None:
        return "unset"
    if isinstance(value, bool):
        return switch[value]
    text = ", ".join(value) if isinstance(value, tuple) else f"{value:g}" if isinstance(value, float) else str(value)
    return text or "none"


def _section(heading: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |\n" for cells in (columns, *rows))
    return f"\n## {heading}\n\n{head}{'|---' * len(columns)}|\n{''.join(body)}"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
