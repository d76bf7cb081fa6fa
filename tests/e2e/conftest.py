from contextlib import ExitStack

import pytest

from tests.fakes.authority import Authority
from tests.fakes.provider import FakeProvider
from tests.fakes.proxy import Proxy, create_mitmproxy_ca
from tests.fakes.script import PATIENCE


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="session")
def mitmproxy_ca(tmp_path_factory):
    return create_mitmproxy_ca(tmp_path_factory.mktemp("mitmproxy-ca"))


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def provider(authority):
    """A fake provider over TLS."""
    with FakeProvider(tls=authority) as provider:
        yield provider


@pytest.fixture
def start_proxy(tmp_path_factory, mitmproxy_ca, authority, cleanup):
    """`start_proxy(mode=..., pxcache_profile=...)` is a running Proxy that trusts the provider and other proxies."""
    trust = [authority.ca_file, mitmproxy_ca / "mitmproxy-ca-cert.pem"]

    def start(**options):
        proxy = Proxy(tmp_path_factory.mktemp("proxy"), ca_folder=mitmproxy_ca, trust=trust, **options)
        cleanup.callback(lambda: print(proxy.console))  # pytest shows it when the test fails
        return cleanup.enter_context(proxy)

    return start


@pytest.fixture
def proxy(start_proxy):
    return start_proxy()


@pytest.fixture
def connect(provider, cleanup):
    """`connect(proxy)` is the Clients that reach the provider through that proxy."""
    from tests.fakes.clients import Clients  # the SDKs are slow to import, and not every test needs them

    return lambda proxy: cleanup.enter_context(Clients(provider, proxy))


@pytest.fixture
def clients(connect, proxy):
    return connect(proxy)


@pytest.fixture(scope="module")  # Playwright occupies the thread's event loop, which other modules need
def browser(program):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program("chromium")) as browser:
        yield browser


@pytest.fixture
def window(browser):
    with browser.new_context() as context:
        yield context


@pytest.fixture
def page(window):
    """The test fails if a script does, or if the page breaks its own content security policy."""
    with window.new_page() as page:
        page.set_default_timeout(PATIENCE * 1000)
        faults = []
        said = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: said.append(message.text))
        yield page
    assert faults == []
    assert [text for text in said if "Content Security Policy" in text] == []
