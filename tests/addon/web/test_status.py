from pxcache_addon.web.status import RecentHosts


def test_only_the_latest_hosts_are_kept():
    hosts = RecentHosts()
    for number in range(80):
        hosts.add(f"{number}.example")
        hosts.add("often.example")
    assert list(hosts) == [*(f"{number}.example" for number in range(31, 80)), "often.example"]
