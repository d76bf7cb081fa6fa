import csv
import io

import pytest

from pxcache_addon.reporting.spreadsheet import as_csv


def cells(value, delimiter=","):
    text = as_csv(["by", "name"], [{"by": "tag", "name": value}]).decode("utf-8-sig")
    return list(csv.reader(io.StringIO(text), delimiter=delimiter))[1]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-home-shop", "@SUM(A1)", " =A1", "007", "12345678e9", "1/2", "TRUE"])
def test_text_that_a_spreadsheet_would_work_out_gets_an_apostrophe(text):
    assert cells(text) == ["tag", f"'{text}"]


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        ('a "b", c', 'a "b", c'),
        ("feature=search", "feature=search"),
        ("a\r\n=1\x1b", r"a\r\n=1\x1b"),
        ("half \ud83d", r"half \ud83d"),
        (-0.25, "-0.250000"),
        (1e-5, "0.000010"),
        (None, ""),
    ],
)
def test_other_values_arrive_in_one_cell(value, cell):
    assert cells(value) == ["tag", cell]


def test_no_formula_begins_where_semicolons_part_the_cells():
    assert cells("a;=1+1;b", delimiter=";") == ["tag,a", "'=1+1", "b"]


def test_only_text_beyond_ascii_is_marked_as_utf_8():
    assert as_csv(["name"], [{"name": "cafe"}]) == b"name\r\ncafe\r\n"
    assert as_csv(["name"], [{"name": "café"}]) == b"\xef\xbb\xbfname\r\ncaf\xc3\xa9\r\n"
