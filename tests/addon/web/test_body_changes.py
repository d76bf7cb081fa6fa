from pxcache_addon.web.body_changes import changed_lines
from tests.fakes import work


def test_a_marker_on_a_bare_string_leaves_its_text_unmarked():
    text = work.prose(1, 30)
    marked = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]
    lines = changed_lines({"system": text}, {"system": marked}).split("\n")
    assert [line for line in lines if line.startswith(("-", "+"))] == [
        '+ type: "text"',
        "+ text:",
        "+ cache_control:",
        '+ type: "ephemeral"',
    ]
    assert [line for line in lines if line.startswith("@@")] == ["@@ system[0].type", "@@ system[0].cache_control"]


def test_turns_that_went_do_not_make_the_later_ones_differ():
    messages = [{"content": f"turn {at}"} for at in range(30)]
    lines = changed_lines({"messages": messages}, {"messages": messages[:3] + messages[5:]}).split("\n")
    assert lines[1:6] == [
        "@@ messages[3].content",
        '  content: "turn 1"',
        '  content: "turn 2"',
        '- content: "turn 3"',
        '- content: "turn 4"',
    ]
    assert len(lines) == 8


def test_an_image_is_named_by_its_size_and_text_is_inert():
    shown = changed_lines({}, {"data": "A" * 5000, "\x1b\n": "\x1b[2J" + "x" * 50})
    assert "+ data: (5,000 characters of base64)" in shown
    assert shown.replace("\n", "").isprintable()
