import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pxcache_addon.launch.trust import Trust, authority_file, certificates_in, system_roots
from tests.fakes.authority import Authority


def test_first_uses_at_once_agree_on_one_authority(tmp_path):
    with ThreadPoolExecutor() as threads:
        first, *others = threads.map(lambda _: Trust.prepare(tmp_path / "new", {}), range(3))
    assert others == [first, first]
    assert certificates_in(first.variables["NODE_EXTRA_CA_CERTS"]) == certificates_in(tmp_path / "new/mitmproxy-ca.pem")


def test_all_that_was_trusted_stays_trusted(tmp_path):
    company = Authority(tmp_path).ca_file
    company.write_bytes(b"\xef\xbb\xbf# Our roots\r\n" + company.read_bytes().replace(b"\n", b"\r\n"))
    trust = Trust.prepare(tmp_path, {"AWS_CA_BUNDLE": str(company), "SSL_CERT_FILE": str(tmp_path / "gone")})
    extra = certificates_in(company) | certificates_in(authority_file(tmp_path))
    assert len(extra) == 2
    assert certificates_in(trust.variables["CODEX_CA_CERTIFICATE"]) == extra
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"):
        assert certificates_in(trust.variables[name]) == extra | system_roots()
    assert ssl.create_default_context(cafile=trust.all_roots).cert_store_stats()["x509"] > 100
    assert "HTTPLIB2_CA_CERTS" not in trust.variables


def test_a_shell_that_is_already_set_up_gets_the_same_roots(tmp_path):
    first = Trust.prepare(tmp_path, {})
    assert Trust.prepare(tmp_path, first.variables).all_roots == first.all_roots


def test_the_users_own_authority_is_kept_and_its_key_stays_private(tmp_path):
    Authority(tmp_path)
    own = (tmp_path / "provider.pem").rename(tmp_path / "mitmproxy-ca.pem")
    roots = Trust.prepare(tmp_path, {}).variables["NODE_EXTRA_CA_CERTS"]
    assert certificates_in(roots) == certificates_in(own)
    assert "PRIVATE" not in Path(roots).read_text() + authority_file(tmp_path).read_text()
