"""`pxcache export`: draws files as the pages that the proxy would send."""

import re
import sys
import time
from pathlib import Path

import click

from pxcache_addon.cli import Failure
from pxcache_addon.cli.assignments import settings_of
from pxcache_addon.cli.options import DEFAULT_MODEL, dir_option, json_option, set_option
from pxcache_addon.cli.output import note, print_json, print_tables
from pxcache_addon.files.sources import gather
from pxcache_addon.reporting.numbers import counted, dollars, percent, size
from pxcache_addon.reporting.table import Cell, Table, gain
from pxcache_addon.storage.state import MODELS_FILE, State
from pxcache_core.library import Rendered, render
from pxcache_core.steps.settings import OPTIONS

_FACT_SHEET = "fact-sheet.txt"
_OWN_FILE = re.compile(r"page-\d{3,}\.png|fact-sheet\.txt")
_MISSING_SHOWN = 5


@click.command("export")
@click.argument("paths", metavar="[PATH]...", type=Path, nargs=-1)
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="The model whose page size and font to use.")
@click.option(
    "-o",
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="pxcache-export",
    show_default=True,
    help="The folder to write. An earlier export in it is replaced.",
)
@set_option
@json_option
@dir_option
def command(
    paths: tuple[Path, ...], model: str, out: Path, assignments: tuple[str, ...], as_json: bool, folder: Path | None
) -> None:
    """Draw files, folders or standard input as the pages that the proxy would send, with a fact sheet and the cost.

    From a folder, the text files that git does not ignore are taken, apart from links and files named like secrets.
    """
    if not paths and sys.stdin.isatty():
        raise click.UsageError("name a file or a folder, or pipe text in")
    state = State(folder)
    rules = state.models().find("", model)
    settings = settings_of("balanced", assignments)
    earlier = _earlier_export(out)
    options = {option.name: settings.value(option.name) for option in OPTIONS}
    sources = gather(paths or [Path("-")], without=out)
    text = sources.document
    rendered = render(text, model, models=state.overrides(MODELS_FILE), **options)
    for reason in sources.left_out:
        note(f"Left out {reason}")
    if not rendered.pages:
        raise Failure("there is no text to draw")
    pages = _write(rendered, out, earlier)
    text_usd = rules.dollars(rendered.text_tokens, rendered.text_tokens, time.time())
    image_usd = rules.dollars(rendered.image_tokens, rendered.image_tokens, time.time())
    if not as_json:
        _print(rendered, f"{counted(len(sources.texts), 'file')} drawn for {model}, in {out}", text_usd, image_usd)
        return
    print_json(
        {
            "model": model,
            "files": list(sources.texts),
            "chars": len(text),
            "pages": [
                {"path": str(path), "width": w, "height": h} for path, (w, h) in zip(pages, rendered.sizes, strict=True)
            ],
            "fact_sheet": str(out / _FACT_SHEET),
            "text": {"tokens": rendered.text_tokens, "usd": text_usd},
            "image": {"tokens": rendered.image_tokens, "usd": image_usd},
            "missing_glyphs": _missing(rendered),
        }
    )


def _earlier_export(out: Path) -> list[Path]:
    """Return an earlier export's files. Pages without a fact sheet are not ours, so they raise Failure."""
    if not out.exists():
        return []
    own = [path for path in out.iterdir() if _OWN_FILE.fullmatch(path.name)]
    if own and out / _FACT_SHEET not in own:
        raise Failure(f"{min(own)} is not from an export and would be lost; choose another folder with --out")
    return own


def _write(rendered: Rendered, out: Path, earlier: list[Path]) -> list[Path]:
    """Write the fact sheet and the pages in place of an `earlier` export, and return the paths of the pages."""
    out.mkdir(parents=True, exist_ok=True)
    sheet = f"The images hold text. {rendered.legend}\n"
    if rendered.fact_sheet:
        sheet += f"Exact strings in them: {rendered.fact_sheet}\n"
    (out / _FACT_SHEET).write_bytes(sheet.encode())
    digits = max(3, len(str(len(rendered.pages))))
    paths = [out / f"page-{number:0{digits}}.png" for number in range(1, len(rendered.pages) + 1)]
    for path, png in zip(paths, rendered.pages, strict=True):
        path.write_bytes(png)
    for stale in set(earlier) - {*paths, out / _FACT_SHEET}:
        stale.unlink()
    return paths


def _print(rendered: Rendered, title: str, text_usd: float | None, image_usd: float | None) -> None:
    share = 1 - rendered.image_tokens / max(rendered.text_tokens, 1)
    verdict = f"{percent(abs(share))} {'less' if share >= 0 else 'more'} than text"
    rows: list[tuple[Cell, ...]] = [
        ("as text", f"{rendered.text_tokens:,} tokens", dollars(text_usd), "estimated, uncached"),
        ("as pages", f"{rendered.image_tokens:,} tokens", dollars(image_usd), gain(verdict, share)),
        ("written", counted(len(rendered.pages), "page"), size(sum(map(len, rendered.pages))), f"and {_FACT_SHEET}"),
    ]
    print_tables(Table(title, rows))
    missing = list(_missing(rendered).items())[:_MISSING_SHOWN]
    if missing:
        note("Drawn as code points, for want of a glyph: " + ", ".join(f"{point} ({n:,})" for point, n in missing))


def _missing(rendered: Rendered) -> dict[str, int]:
    return {f"U+{ord(char):04X}": count for char, count in rendered.missing.items()}
