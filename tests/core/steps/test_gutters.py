import pytest

from tests.fakes.driver import Driver
from tests.fakes.follower import expanded
from tests.fakes.work import START, numbered, source

FILE = source("a.py")


def sent_for(tool, text, talk=START):
    return Driver(profile="lossless").send(talk.tool(tool, {"file_path": "a.py"}, text))


@pytest.mark.parametrize("separator", ["\t", "→"])
def test_the_padding_goes_and_each_line_keeps_its_number_and_its_own_indent(separator):
    assert sent_for("Read", numbered(FILE, "{:>6}" + separator)).results == [numbered(FILE, "{}" + separator)]


def test_a_file_that_itself_holds_numbered_lines_keeps_their_padding():
    listing = numbered(FILE, "{:>6}\t")
    assert sent_for("Read", numbered(listing, "{:>6}\t")).results == [numbered(listing)]
    assert sent_for("read_file", listing).results == [listing]


def test_a_gutter_that_ends_in_a_space_stays():
    text = numbered(FILE, "{:>4} | ")
    assert sent_for("Read", text).results == [text]


def test_a_second_read_points_at_the_first():
    text = numbered(FILE, "{:>6}→")
    sent = sent_for("Read", text, START.tool("Read", {"file_path": "a.py"}, text))
    assert sent.results[1].startswith("[pxcache: this result is identical")
    assert expanded(sent.blocks) == [numbered(FILE, "{}→")] * 2
