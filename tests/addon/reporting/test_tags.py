import pytest

from pxcache_addon.reporting.tags import parse_filter, read_tags


@pytest.mark.parametrize(
    ("text", "tags"),
    [
        ("", {}),
        ("feature=search,customer=42", {"feature": "search", "customer": "42"}),
        (" a = b c ,, \t", {"a": "b c"}),
        ("a=1, a=2, A=3", {"a": "2", "A": "3"}),
        ("query=x=1,canary", {"query": "x=1", "canary": ""}),
        ("<b>=[red]'; --%2C\x1b", {"<b>": "[red]'; --%2C\x1b"}),
        (f"{'n' * 40}={'é' * 80}", {"n" * 40: "é" * 80}),
    ],
)
def test_tags_are_read_as_they_stand(text, tags):
    assert read_tags(text) == (tags, [])


def test_what_does_not_fit_is_named_and_the_rest_is_kept():
    tags, [nameless, too_many] = read_tags("=x," + ",".join(f"t{number}=1" for number in range(5000)) + ",t0=2")
    assert tags == {"t0": "2"} | {f"t{number}": "1" for number in range(1, 8)}
    assert ("without a name" in nameless, "first 8" in too_many) == (True, True)


def test_long_tags_stay_apart_and_are_found_by_their_whole_text():
    texts = [f"{'n' * 99}={'v' * 9000}{end}" for end in "ab"]
    (one, [warning]), (other, _) = map(read_tags, texts)
    [(name, value)] = one.items()
    assert (len(name), len(value), "shortened" in warning) == (40, 80, True)
    assert one != other
    assert parse_filter(texts[0]) == parse_filter(f"{name}={value}") == (f"{name}={value}",)


@pytest.mark.parametrize("text", ["", ",", "feature", "=search", "a=1,b"])
def test_a_filter_needs_names_and_values(text):
    with pytest.raises(ValueError, match="as in feature=search"):
        parse_filter(text)
