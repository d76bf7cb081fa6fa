"""Writes figures as CSV, in which a spreadsheet takes no name for a formula or a number."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from pxcache_addon.reporting.escaping import escape_control

Record = Mapping[str, object]  # by column

# Where the decimal sign is a comma, a spreadsheet also begins a cell after each semicolon.
_BEFORE_FORMULA = re.compile(r"(?:^|(?<=;))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_LOOKS_LIKE_A_VALUE = re.compile(r"(?=.*\d)[\d\s.,:/%$()e+-]+|true|false", re.IGNORECASE)


def as_csv(columns: Sequence[str], records: Iterable[Record]) -> bytes:
    """Return a line of headings and a line for each record. A value that is unknown or missing leaves its cell empty.

    Text beyond ASCII gets a byte order mark, without which Excel does not read the file as UTF-8.
    """
    lines = io.StringIO()
    writer = csv.writer(lines)
    writer.writerow(columns)
    writer.writerows([_cell(record.get(column)) for column in columns] for record in records)
    text = lines.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def _cell(value: object) -> object:
    if isinstance(value, str):
        return _kept_as_text(value)
    if isinstance(value, float):
        return f"{value:z.6f}"
    return value


def _kept_as_text(text: str) -> str:
    """Put an apostrophe ahead of anything that a spreadsheet would work out or convert, such as `=A1` or `007`."""
    text = _BEFORE_FORMULA.sub("'", escape_control(text))
    if _LOOKS_LIKE_A_VALUE.fullmatch(text):
        return f"'{text}"
    return text
