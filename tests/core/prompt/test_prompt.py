from hashlib import sha256

import pytest

from pxcache_core.prompt.blocks import Block, Call, Image, Kind, Marker
from pxcache_core.prompt.jsonio import as_text
from tests.core.formats.samples import PIXEL


def test_the_digest_covers_content_but_no_marker():
    def result(**fields):
        return Block(Kind.RESULT, "user", "x", **fields).seal().digest

    assert result(marker=Marker("cache_control", {})) == sha256(b"x").digest()
    assert len({result(), result(error=True), result(extra="error"), result(images=(Image(PIXEL),))}) == 4


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        ('{"id": 123456789012345678901234567890}', '{"id":123456789012345678901234567890}'),
        ("*** Begin Patch", '{"input":"*** Begin Patch"}'),
        ("{cut", '{"input":"{cut"}'),
        ("[1]", '{"input":"[1]"}'),
    ],
)
def test_arguments_are_always_an_exact_object(source, arguments):
    assert as_text(Call("tool", source).arguments) == arguments


@pytest.mark.parametrize(("data", "size"), [(PIXEL, (1, 1)), (PIXEL[:12], None), ("https://é/a.png", None), ("", None)])
def test_an_images_size_is_read_or_unknown(data, size):
    assert Image(data).measure() == size
