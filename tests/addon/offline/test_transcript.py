import json

import pytest

from pxcache_addon.offline.recordings.reader import read_recording


def entry(kind, uuid, parent, **fields):
    return {"type": kind, "uuid": uuid, "parentUuid": parent, **fields}


def user(uuid, parent, **fields):
    return entry("user", uuid, parent, message={"role": "user", "content": uuid}, **fields)


def reply(uuid, parent, block=None, model="m", **fields):
    """Entries whose uuids start with the same letter are parts of one reply."""
    message = {"id": uuid[0], "model": model, "content": [block or {"type": "text", "text": uuid}]}
    return entry("assistant", uuid, parent, message=message, **fields)


def call(uuid, parent):
    return reply(uuid, parent, {"type": "tool_use", "id": uuid, "name": "Read", "input": {}})


def result(uuid, parent, call_id):
    block = {"type": "tool_result", "tool_use_id": call_id, "content": uuid}
    return entry("user", uuid, parent, message={"content": [block]})


def boundary(uuid, **metadata):
    return entry("system", uuid, None, subtype="compact_boundary", compactMetadata=metadata)


def read(tmp_path, entries):
    path = tmp_path / "transcript"
    path.write_text("\n".join(map(json.dumps, entries)))
    return list(read_recording(path))


def outline(request):
    return " | ".join(
        " ".join(block.get("text") or block.get("id") or block["content"] for block in message["content"])
        for message in json.loads(request.body)["messages"]
    )


START = [user("u", None), reply("A", "u")]
KEPT = {"headUuid": "v", "tailUuid": "B", "anchorUuid": "s"}
COMPACTED = [*START, user("v", "A"), reply("B", "v"), boundary("x", preservedSegment=KEPT), user("s", "x")]
CASES = {
    "split reply": (
        [*START, call("A2", "A"), result("r", "A2", "A2"), reply("B", "r")],
        ["u", "u | A A2 | r"],
    ),
    "parallel results on separate branches": (
        [*START, call("A2", "A"), call("A3", "A2"), result("r", "A2", "A2"), result("s", "A3", "A3"), reply("B", "r")],
        ["u", "u | A A2 A3 | r s"],
    ),
    "a result between two calls": (
        [*START, call("A2", "A"), result("r", "A2", "A2"), call("A3", "r"), result("s", "A3", "A3"), reply("B", "s")],
        ["u", "u | A A2 A3 | r s"],
    ),
    "rewind": (
        [*START, user("v", "A"), reply("B", "v"), user("w", "A"), reply("C", "w")],
        ["u", "u | A | v", "u | A | w"],
    ),
    "side chain, and a parent that was never written": (
        [*START, user("t", None, isSidechain=True), reply("S", "t", isSidechain=True), user("v", "?"), reply("B", "v")],
        ["u", "t", "u | A | v"],
    ),
    "compaction": ([*START, boundary("x"), user("s", "x"), user("v", "s"), reply("B", "v")], ["u", "s v"]),
    "kept entries, continued from the summary": (
        [*COMPACTED, user("w", "s"), reply("C", "w")],
        ["u", "u | A | v", "s v | B | w"],
    ),
    "kept entries, continued from their tail": (
        [*COMPACTED, user("w", "B"), reply("C", "w")],
        ["u", "u | A | v", "s v | B | w"],
    ),
    "bookkeeping and repeated entries": (
        [{"type": "summary", "leafUuid": "z"}, *START, *START, entry("progress", "p", "A"), {"type": "new"}],
        ["u"],
    ),
    "replies that the client made up": (
        [user("u", None), reply("E", "u", isApiErrorMessage=True), reply("N", "E", model="<synthetic>"), *START[:1]],
        [],
    ),
    "a retry after an error": (
        [user("u", None), reply("E", "u", isApiErrorMessage=True), user("v", "E"), reply("A", "v")],
        ["u v"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_history_before_each_reply(tmp_path, case):
    entries, expected = CASES[case]
    assert [outline(request) for request in read(tmp_path, entries)] == expected


def test_model_time_source_and_marker(tmp_path):
    asked = user("v", "A", timestamp="1970-01-01T00:01:00Z")
    request = read(tmp_path, [*START, asked, reply("B", "v", model="other", timestamp="1970-01-01T00:02:00Z")])[1]
    body = json.loads(request.body)
    assert (body["model"], request.at, request.source) == ("other", 60, f"{tmp_path / 'transcript'}:4")
    assert ["cache_control" in message["content"][0] for message in body["messages"]] == [False, False, True]


def test_a_request_begins_with_the_bytes_of_the_one_before_up_to_its_marker(tmp_path):
    entries = [*START, user("v", "A"), reply("B", "v"), user("w", "B"), reply("C", "w")]
    _, second, third = read(tmp_path, entries)
    ahead_of_marker = second.body.rpartition(b',"cache_control"')[0]
    assert ahead_of_marker.endswith(b'"text":"v"')
    assert third.body.startswith(ahead_of_marker)


def test_half_a_character_becomes_a_question_mark_and_a_whole_one_stays(tmp_path):
    asked = entry("user", "u", None, message={"content": "\ud83d \N{GRINNING FACE} \ude00"})
    [request] = read(tmp_path, [asked, reply("A", "u")])
    assert outline(request) == "? \N{GRINNING FACE} ?"
