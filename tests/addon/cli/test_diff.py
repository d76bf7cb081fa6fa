import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.fakes.conversation import FORMATS, render
from tests.fakes.work import START, busy

TALK = busy(replace(START, system="Rules. Mode: build"), 3)
EDITED = replace(TALK, system="Rules. Mode: \x1b[2J[red]plan")


def save(name, talk, wire_format="anthropic", **options):
    Path(name).write_bytes(render(talk, wire_format, **options).raw)
    return name


@pytest.mark.parametrize("wire_format", FORMATS)
def test_growth_is_intact_and_an_edit_is_a_break(pxcache, wire_format):
    a = save("a", TALK, wire_format)
    assert pxcache("diff", a, save("b", busy(TALK, 1), wire_format)).stdout.startswith("Intact")
    out = pxcache("diff", a, save("b", EDITED, wire_format), status=1).stdout
    assert "system[0] (system, char 13)" in out
    assert ">  system[0]" in out
    assert "system:18" in out


def test_changed_tools_and_settings_are_named(pxcache):
    reordered = replace(TALK, tools=(TALK.tools[1], TALK.tools[0], *TALK.tools[2:]))
    out = " ".join(pxcache("diff", save("a", TALK), save("b", reordered, model="other"), status=1).stdout.split())
    assert "settings changed model" in out
    assert "tools moved Edit" in out


def test_a_tool_that_left_the_middle_of_the_list_is_the_only_change(pxcache):
    fewer = replace(TALK, tools=(TALK.tools[0], *TALK.tools[2:]))
    lines = pxcache("diff", save("a", TALK), save("b", fewer), status=1).stdout.splitlines()
    (marked,) = (line for line in lines if line.lstrip().startswith(">"))
    assert "tool-Edit" in marked
    assert marked.endswith("only in A")
    assert not any("length change" in line for line in lines)


def test_a_space_at_the_end_of_a_text_is_shown(pxcache):
    files = save("a", TALK), save("b", replace(TALK, system=f"{TALK.system} "))
    assert "Mode: build·" in pxcache("diff", *files, "--show-text", status=1).stdout


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_prompt_text_is_printed_only_on_request_and_is_inert(pxcache, options):
    files = save("a", TALK), save("b", EDITED)
    assert "Mode" not in pxcache("diff", *files, *options, status=1).output
    shown = pxcache("diff", *files, *options, "--show-text", status=1).output
    assert "[2J[red]plan" in shown
    assert shown.replace("\n", "").isprintable()


def test_identical_pairs_are_folded_unless_all_are_asked_for(pxcache):
    a = save("a", TALK)
    assert "messages[0-6]" in pxcache("diff", a, a).stdout
    assert "messages[3]" in pxcache("diff", a, a, "--all").stdout


def test_opentelemetry_messages_are_read(pxcache_json):
    for name in "ab":
        Path(name).write_text(json.dumps([{"role": "user", "parts": [{"type": "text", "content": f"hi {name}"}]}]))
    assert pxcache_json("diff", "a", "b", status=1)["first_break"]["offset"] == 3


def test_a_request_reads_the_same_however_it_was_saved(pxcache):
    talk = TALK.assistant("Why?").user("Caf\xe9 \ud83d")
    resaved = json.dumps(render(talk, "anthropic").body, indent=2).replace("\n", "\r\n").encode("utf-16")
    assert pxcache("diff", save("a", talk), "-", stdin=resaved).stdout.startswith("Intact")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "b: the file is empty"),
        ('{"messages": [,]}', "b, line 1, column 15: not valid JSON"),
        ('{"name": "x"}', "b: not a request body"),
        ("7", "b: not a request body"),
        ('{"messages": [3]}', "b: not shaped like a request"),
    ],
)
def test_unreadable_input_is_status_2_and_names_its_file(pxcache, content, message):
    Path("b").write_text(content)
    assert message in pxcache("diff", save("a", TALK), "b", status=2).output
