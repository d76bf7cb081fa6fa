import subprocess
import sys

_START_A_PROXY = "import sys; from pxcache_addon.proxy.addon import Pxcache; Pxcache(); print(*sys.modules)"


def test_a_proxy_starts_without_the_page_its_templates_and_the_highlighter():
    loaded = set(subprocess.check_output([sys.executable, "-c", _START_A_PROXY], text=True).split())
    assert "pxcache_addon.web.explorer" in loaded
    assert loaded & {"pxcache_addon.web.site", "pxcache_addon.reporting.html", "diff_match_patch"} == set()
