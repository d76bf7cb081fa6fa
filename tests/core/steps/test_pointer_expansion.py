"""A reader that knows only the words of the pointers must get every result back from the request as sent."""

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.fakes.driver import Driver
from tests.fakes.follower import expanded
from tests.fakes.work import START, log, numbered, read, run, source

FILE = source("a.py", 120).split("\n")
LOG = log(1, 400).split("\n")


def pieces_of(lines):
    piece = st.tuples(st.integers(0, len(lines) - 1), st.integers(1, len(lines))).map(lambda p: lines[p[0] :][: p[1]])
    return st.lists(piece | st.sampled_from([[""], ["    return None"], ["new line of text"]]), min_size=1, max_size=4)


USES = st.tuples(st.sampled_from(["read", "cat", "write", "run"]), pieces_of(FILE), pieces_of(LOG))


def is_cut(text):
    return text.startswith("[pxcache: the user's local proxy left part")


@settings(max_examples=60, deadline=None, phases=[Phase.generate])
@given(st.lists(USES, min_size=2, max_size=6))
def test_every_pointer_expands_exactly(uses):
    talk, originals = START, []
    for at, (how, code, output) in enumerate(uses):
        text = "\n".join(line for piece in (output if how == "run" else code) for line in piece) + "."
        originals.append(numbered(text) if how in ("read", "write") else text)
        if how == "write":
            talk = talk.tool("Write", {"file_path": f"{at}.py", "content": text}, originals[-1])
        else:
            command = f"cat {at}.py" if how == "cat" else f"make {at}"
            talk = read(talk, f"{at}.py", text) if how == "read" else run(talk, command, text)
    sent, only_cut = (Driver(profile="lossless", budget=True, repeats=on).send(talk) for on in (True, False))
    for text, original, cut in zip(expanded(sent.blocks), originals, only_cut.results, strict=True):
        assert text == (cut if is_cut(text) else original)


def test_a_write_s_confirmation_points_at_what_was_written_unless_it_adds_line_numbers():
    text = "\n".join(FILE)
    arguments = {"file_path": "b.py", "content": text}
    sent = Driver().send(START.tool("Write", arguments, f"Written.\n{text}"))
    assert len(sent.results[0]) < 300
    assert expanded(sent.blocks) == [f"Written.\n{text}"]
    with_numbers = f"Written.\n{numbered(text)}"
    assert Driver().send(START.tool("Write", arguments, with_numbers)).results == [with_numbers]


def edited_and_read_again(text):
    """A file is read, has its first line replaced, and is read again."""
    talk = read(START, "a.py", text).tool("Edit", {"file_path": "a.py", "new_string": "import os"}, "Done.")
    return read(talk, "a.py", "\n".join(["import os", *text.split("\n")[1:]]))


def test_a_drawn_file_that_is_read_again_points_at_its_pages():
    _, first, _, again = Driver(profile="max").play(edited_and_read_again(source("big.py", 400)))
    assert again.pictures == first.pictures != []
    assert again.results[-1].endswith('those numbered 3-400 in the images of the previous Read(file_path="a.py")]')


def test_a_model_without_vision_gets_no_pointer_to_pages():
    driver, talk = Driver("chat", "max"), edited_and_read_again(source("big.py", 400))
    assert "in the images of" in driver.play(talk)[-1].results[-1]
    driver.model = "deepseek-v4-pro"
    assert "images" not in driver.send(run(talk, "ls", "a.py")).text
