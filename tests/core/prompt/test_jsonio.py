import pytest

from pxcache_core.prompt.jsonio import MAX_DEPTH, Unreadable, as_bytes, dumps, parse, try_parse


def nested(depth):
    return b"[" * depth + b"1" + b"]" * depth


@pytest.mark.parametrize(
    "data",
    [
        '{"b":1,"a":"é🙂"}'.encode(),
        b"[18446744073709551616,-9223372036854775809," + b"9" * 5000 + b"]",
        b"[1.0,1.10,1e3,1E+2,-0,-0.0,1e400,1e-400,0.1000000000000000055511151231257827]",
        rb'{"\ud83d":"cut \ud83d and \ude00"}',
        rb'"\\ud83d is six characters"',
        '"\U0010f83d"'.encode(),
        nested(300),
        nested(MAX_DEPTH),
    ],
    ids=lambda data: repr(data[:30]),
)
def test_values_are_written_back_exactly_inside_an_edited_document(data):
    document = parse(data)
    assert document.encode(document.value) == data
    if not data.startswith(b"[["):
        assert document.encode({"edited": document.value}) == b'{"edited":' + data + b"}"


@pytest.mark.parametrize(
    ("data", "value"),
    [(b'\xef\xbb\xbf {"a": [1, 2.5]}\r\n', {"a": [1, 2.5]}), (rb'"\uD83D\uDE42 \u00e9 \/"', "🙂 é /")],
)
def test_other_spellings_give_plain_values(data, value):
    assert parse(data).value == value


def test_half_an_emoji_can_be_encoded_and_moved():
    document = parse(rb'"ab\uD83D"')
    assert len(document.value) == 3
    assert document.encode(document.value.encode().decode()[::-1]) == rb'"\ud83dba"'


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", r"not JSON: expecting value \(line 1, column 1\)"),
        (b'{"secret": "cut', "not JSON: unterminated string"),
        (b'{"secret": 1} {}', "not JSON: extra data"),
        (rb'"\UD83D \ud83d"', "not JSON: invalid"),
        (b"[NaN]", "NaN is not a number"),
        (b'"secret\xff"', "not UTF-8 at byte 7"),
        (b'{"secret":1,"secret":2}', "the same key twice"),
        ('"\\ud83d \U0010f83d"'.encode(), "both lone surrogates and the private-use characters"),
        (nested(MAX_DEPTH + 1), "nested more than 512 levels deep"),
        (b"[" * 1_000_000, "nested more than 512 levels deep"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_what_cannot_be_kept_exactly_is_refused_with_the_cause(data, cause):
    with pytest.raises(Unreadable, match=cause) as error:
        parse(data)
    assert "secret" not in str(error.value)


def test_keys_are_sorted_at_any_depth():
    deep = nested(300)
    assert dumps(parse(b'{"b":1,"a":%s}' % deep).value, sort_keys=True) == b'{"a":%s,"b":1}' % deep


@pytest.mark.parametrize(("text", "value"), [("[1]", [1]), (b"\xef\xbb\xbf[1]", [1]), ("[1", None), ('"\ud83d"', None)])
def test_looking_at_text_never_raises(text, value):
    assert try_parse(text) == value


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b'{"a": 1}', b'{"a": 1}'),
        ('{"a": "\ud83d"}', rb'{"a": "\ud83d"}'),
        ({"a": "é"}, '{"a":"é"}'.encode()),
        ({"a": "é\ud83d", "b": 10**20}, r'{"a":"é\ud83d","b":100000000000000000000}'.encode()),
    ],
    ids=["bytes", "text", "value", "value that orjson refuses"],
)
def test_a_body_becomes_the_bytes_that_a_client_would_send(body, expected):
    assert as_bytes(body) == expected


def test_a_value_that_json_cannot_express_is_unreadable():
    with pytest.raises(Unreadable, match="cannot express"):
        as_bytes({"a": object()})
