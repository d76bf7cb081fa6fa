import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scripts.fuzz import as_events, check_body, check_stream, mutated
from tests.core.formats.samples import REQUESTS, STREAMS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
randoms = st.randoms(use_true_random=True)
BODIES = [body for _, body in REQUESTS.values()]
JSON_PIECES = [
    *'{}[],:" \\',
    "\\ud83d",
    "\\uDE00",
    "\\\\",
    "1e400",
    "-0",
    "9" * 30,
    "NaN",
    '"a"',
    "\ufeff",
    "\U0010f83d",
]
STREAM_PIECES = [b"data:", b"\r", b"\n", b"\r\n", b"\0", b"\xef\xbb\xbf", b"[", b'{"usage":{"input_tokens":5}}']


@seeded
@given(st.sampled_from(BODIES), randoms)
def test_a_body_of_any_shape_is_unreadable_or_written_back_as_it_was(body, random):
    for _ in range(5):
        check_body(json.dumps(mutated(body, random)).encode())


@seeded
@given(st.lists(st.sampled_from(JSON_PIECES), max_size=8), st.sampled_from(["%s", '["%s"]', "[%s]"]))
def test_any_text_is_unreadable_or_written_back_as_it_was(pieces, frame):
    check_body((frame % "".join(pieces)).encode())


@pytest.mark.parametrize("body", BODIES[:3])
def test_a_body_may_be_cut_short_anywhere(body):
    data = json.dumps(body).encode()
    for end in range(len(data)):
        check_body(data[:end])


@seeded
@given(st.sampled_from(list(STREAMS.values())), st.sampled_from(["\n", "\r\n", "\r"]), randoms)
def test_any_split_of_any_events_gives_the_same_reply(events, line_end, random):
    check_stream(as_events(mutated(events, random), line_end), random)


@seeded
@given(st.lists(st.sampled_from(STREAM_PIECES) | st.binary(max_size=4)), randoms)
def test_any_split_of_any_bytes_gives_the_same_reply(pieces, random):
    check_stream(b"".join(pieces), random)


@pytest.mark.parametrize("data", [b'{"system_instruction": {"parts": {"parts": "Hi"}}, "contents": {}}'])
def test_what_atheris_found(data):
    check_body(data)
