"""The context pack through a real proxy."""

from tests.fakes.conversation import Conversation, render
from tests.fakes.driver import reply_to
from tests.fakes.rereading import extends, first_read, reread


def test_the_context_pack_is_frozen_for_each_conversation(proxy, provider, clients, tmp_path):
    (workspace := tmp_path / "shop").mkdir()
    files = {"README.md": "The first edition.", ".gitignore": "hidden.py", "hidden.py": "", ".env": "TOKEN=hush"}
    for name, text in files.items():
        (workspace / name).write_text(text)
    proxy.set(pxcache_context_pack=workspace)
    talk = Conversation().user("Fix the shop.")
    provider.queue(reply_to(talk, first_read(talk)))  # its call's id proves that the next request continues this one
    clients.post(render(talk, "chat"))

    (workspace / "README.md").write_text("The second edition.")
    proxy.set(pxcache_context_pack=f"{workspace}/")  # which builds it afresh
    clients.post(render(first_read(talk), "chat"))
    clients.post(render(Conversation().user("Another task."), "chat"))
    proxy.set(pxcache_context_pack="")
    clients.post(render(reread(talk), "chat"))

    first, second, other, switched_off = provider.requests
    system = "".join(block.text for block in first.blocks if block.role == "system")
    assert "The first edition." in system
    assert (b"hidden.py" in first.raw, b"hush" in first.raw) == (False, False)
    assert extends(second, first)
    assert extends(switched_off, second)
    assert b"The second edition." in other.raw
    assert proxy.events(1)[0]["steps"] == ["context_pack"]


def test_a_workspace_that_has_gone_costs_only_the_pack(proxy, provider, clients, tmp_path):
    (workspace := tmp_path / "shop").mkdir()
    proxy.set(pxcache_context_pack=workspace)
    workspace.rmdir()
    proxy.set(pxcache_profile="lossless")
    clients.post(request := render(Conversation().user("Fix the shop."), "chat"))
    assert provider.requests[0].raw == request.raw
    assert proxy.events(1)[0]["warnings"] == []
    proxy.wait_for_console("warning: .*shop: cannot be read as a folder")
