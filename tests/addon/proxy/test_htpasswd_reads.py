"""What a proxy makes of a sequence of reads of its htpasswd file."""

import asyncio
from pathlib import Path

import pytest
from mitmproxy.addons.proxyauth import ProxyAuth
from mitmproxy.test import taddons

from pxcache_addon.files.reading import UnreadableFile
from pxcache_addon.proxy import htpasswd as module
from pxcache_addon.proxy.console import Console
from tests.fakes.tenants import htpasswd, password


@pytest.mark.parametrize(
    ("reads", "bob_gets_in", "renewals_end"),
    [
        ("whole empty whole half whole whole", "yyyyyy", False),
        ("gone gone gone gone whole whole", "yyyyyy", False),
        ("whole half half whole whole", "yynny", True),
    ],
)
def test_a_passing_state_of_the_file_locks_nobody_out(tmp_path, monkeypatch, reads, bob_gets_in, renewals_end):
    option = htpasswd(tmp_path, ["alice", "bob"])
    whole = Path(option[1:]).read_text()
    texts = {"whole": whole, "half": whole.partition("\n")[0], "empty": ""}
    coming = reads.split()
    seen = []
    ended = []
    proxyauth = ProxyAuth()

    def read(path):
        seen.append("y" if proxyauth.validator("bob", password("bob")) else "n")
        state = coming.pop(0) if coming else "whole"
        if state == "gone":
            raise UnreadableFile(path, "no such file")
        return texts[state]

    async def follow():
        addon = module.Htpasswd(Console(), lambda applies: ended.append(applies("bob")))
        with taddons.context(proxyauth, addon) as context:
            context.options.update(proxyauth=option)
            monkeypatch.setattr(module, "read_without_comments", read)
            while len(seen) <= len(bob_gets_in):
                await asyncio.sleep(0)
            addon.done()

    monkeypatch.setattr(module, "READ_EVERY_S", 0)
    asyncio.run(follow())
    assert "".join(seen[1:]).startswith(bob_gets_in)
    assert any(ended) == renewals_end
