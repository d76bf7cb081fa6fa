import gzip
import io
import json

import pytest

from pxcache_addon.files.reading import (
    JsonLines,
    UnreadableFile,
    json_documents,
    open_binary,
    read_json,
    read_text,
    text_stream,
)

VALUES = [{"text": "café 😀\u2028", "n": [1.5e-7, True, None, -1]}, {"text": "two"}]
TEXT = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in VALUES)
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
SAVED_AS = {
    "utf-8": TEXT.encode(),
    **{f"marked {encoding}": f"\ufeff{TEXT}".encode(encoding) for encoding in ["utf-8", *WIDE]},
    **{encoding: TEXT.encode(encoding) for encoding in WIDE},
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "gzip": gzip.compress(TEXT.encode("utf-16"), mtime=0),
}


def read_json_lines(path):
    return list(json_documents(read_text(path), str(path)))


def read_log(path):
    with open_binary(path) as stream:
        lines = JsonLines(text_stream(stream))
        return list(lines), lines.bad_lines, lines.first_bad_line


@pytest.fixture
def saved(tmp_path):
    def save(data):
        path = tmp_path / "input"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return path

    return save


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_form_reads_like_the_clean_one(saved, form):
    path = saved(SAVED_AS[form])
    assert read_text(path) == TEXT
    assert read_json_lines(path) == list(enumerate(VALUES, 1))
    assert read_log(path) == (list(enumerate(VALUES, 1)), 0, None)


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(b"[1]", mtime=0))))
    assert read_json("-") == [1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("\n{}\n  \n\n[]", [(2, {}), (5, [])]),
        ('{\n "a": [\n  1\n ]\n}\n\n{\n "b": 2\n}\n{}\n', [(1, {"a": [1]}), (7, {"b": 2}), (10, {})]),
        ("{}[] {}\n[]", [(1, {}), (1, []), (1, {}), (2, [])]),
        ("\ufeff{}\n\ufeff[]\n", [(1, {}), (2, [])]),
        ("[18446744073709551617]\n[-9223372036854775809]", [(1, [2**64 + 1]), (2, [-(2**63) - 1])]),
        ('["\\ud83d"]', [(1, ["\ud83d"])]),
    ],
)
def test_values_and_their_lines(saved, text, expected):
    assert read_json_lines(saved(text)) == expected


@pytest.mark.parametrize("ending", [b"", b"\n", b"\r\n\r\n", b"\0\0\0"])
@pytest.mark.parametrize("escaped", [False, True])
def test_the_last_line_may_be_torn_anywhere(saved, escaped, ending):
    line = json.dumps(VALUES[0], ensure_ascii=escaped)
    for cut in range(len(line)):
        assert read_json_lines(saved(b"{}\n" + line[:cut].encode() + ending)) == [(1, {})], line[:cut]


def test_the_last_line_of_a_log_may_be_torn_even_inside_a_character(saved):
    line = json.dumps(VALUES[0], ensure_ascii=False).encode()
    for cut in range(len(line)):
        assert read_log(saved(b"{}\n" + line[:cut])) == ([(1, {})], 0, None), line[:cut]


def test_bad_lines_of_a_log_are_skipped_and_counted(saved):
    data = b'\xef\xbb\xbf{}\r\n{"a": "torn\n\n\xff\xfe\n\0\0[1]\n[NaN]\n' + b"[" * 200_000 + b"\n[2]"
    assert read_log(saved(data)) == ([(1, {}), (5, [1]), (8, [2])], 4, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ["", "é", "ok", "日本", "╔═╗║█▓" * 30, "+/v8 x", "# coding: latin-1\né", "a\x01\x02\x03" * 9]
)
def test_short_and_unusual_text_is_not_taken_for_another_encoding(saved, text, encoding):
    assert read_text(saved(text.encode(encoding))) == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{}\n{"a": 1,, }\n{}', "line 2, column 9: not valid JSON"),
        (b'{}\n{"a": "torn\n{}\n', "line 2, column 12: not valid JSON"),
        (b'{}\n{"a":\n{}\n', "line 2: the file ends in the middle"),
        (b'{"only": "val', "line 1: the file ends in the middle"),
        (b"{}\n[NaN]", "line 2: .*NaN is not a number"),
        (b"// note\n{}", "line 1, column 1: .*a comment"),
        (b"{}\nhello", "line 2, column 1: not valid JSON"),
        (b'{}\n["caf\xe9"]\n', "line 2: byte 0xe9 is not text.*UTF-8"),
        (b"caf\xe9", "byte 0xe9 is not text"),
        (b"\0\0\1\0\1\0\x10\x10\0\0\0\0", "binary file"),
        (b'{}\n{"a": 1,, }\n', "line 2, column 9: not valid JSON"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary file"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-12], "gzip data is cut off"),
        pytest.param(b"[" * 200_000, "nested too deeply", id="deep"),
        pytest.param(b"[" + b"1" * 5000 + b"]", "5000 digits", id="digits"),
    ],
)
def test_bad_content_is_named_with_its_place(saved, data, message):
    path = saved(data)
    with pytest.raises(UnreadableFile, match=message) as raised:
        read_json_lines(path)
    assert str(raised.value).startswith(str(path))


@pytest.mark.parametrize(("text", "message"), [(" \n", "empty"), ("{}\n{}", "line 2: a second"), ('{}\n{"a', "middle")])
def test_read_json_wants_exactly_one_value(saved, text, message):
    with pytest.raises(UnreadableFile, match=message):
        read_json(saved(text))


@pytest.mark.parametrize(("name", "message"), [("absent", "no such file"), (".", "is a folder")])
def test_paths_that_are_not_files(tmp_path, name, message):
    with pytest.raises(UnreadableFile, match=message):
        read_text(tmp_path / name)


def test_a_log_that_starts_with_zeros_is_utf_8(saved):
    assert read_json_lines(saved(b"\0" * 512 + TEXT.encode())) == list(enumerate(VALUES, 1))
