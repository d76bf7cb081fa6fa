import json
import random

import pytest

from pxcache_addon.proxy import codings
from pxcache_addon.proxy.tee import Tee
from pxcache_core import formats
from pxcache_core.prompt.jsonio import Unreadable
from tests.fakes.content_encoding import ENCODINGS, compress, compress_stream, decompress
from tests.fakes.conversation import render
from tests.fakes.judge import Judge
from tests.fakes.work import START, log

TEXT = log("any", 2000).encode()


@pytest.mark.parametrize("encoding", [*ENCODINGS, "deflate"])
def test_what_is_encoded_can_be_read_here_and_elsewhere(encoding):
    encoded = codings.encode(TEXT, encoding)
    assert codings.decode(encoded, f" {encoding.upper()}") == decompress(encoded, encoding) == TEXT


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_a_body_may_have_several_members(encoding):
    assert codings.decode(compress(TEXT, encoding) * 2, encoding) == TEXT * 2


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_body_at_the_limit_is_read_and_a_longer_one_is_not(monkeypatch, encoding):
    monkeypatch.setattr(codings, "MAX_BODY_BYTES", len(TEXT))
    assert codings.decode(compress(TEXT, encoding), encoding) == TEXT
    with pytest.raises(Unreadable, match="larger than"):
        codings.decode(compress(TEXT + b".", encoding), encoding)


@pytest.mark.parametrize("encoding", [None, *ENCODINGS])
def test_any_split_of_a_reply_passes_unchanged_and_gives_the_same_usage(encoding):
    request = render(START, "anthropic", stream=True)
    seen = Judge().ask(request.path, request.raw)
    body = b"".join(compress_stream(seen.format.frames(seen.events), encoding))
    for seed in range(20):
        cuts = sorted(random.Random(seed).choices(range(len(body)), k=seed * seed))
        chunks = [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]
        tee = Tee(formats.ANTHROPIC, encoding or "")
        assert [tee(chunk) for chunk in chunks] == chunks
        usage = tee.close().usage
        assert (usage.input, usage.output, tee.warnings) == (seen.usage.total, seen.reply.tokens, [])


def test_a_request_of_32_mb_with_attachments_and_some_wide_text_is_within_the_limits():
    body = json.dumps(["😀" + TEXT.decode(), "A" * 32_000_000]).encode()
    assert len(codings.decode(body, "")) == len(body)


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_a_body_that_swells_comes_in_small_pieces(encoding):
    sizes = [len(piece) for piece in codings.Decompressor(encoding).feed(compress(bytes(2**24), encoding))]
    assert sum(sizes) == 2**24
    assert max(sizes) <= 2**20
