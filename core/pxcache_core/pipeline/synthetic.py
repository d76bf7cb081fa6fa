# forwards
from pxcache_core.costs.lifetime import MOST_RENEWAL_OUTPUT as LEAST_OUTPUT  # noqa: F401


def renewal(exchange):
    from types import SimpleNamespace

    from pxcache_core.own_requests.renewal import LastRequest

    last = LastRequest.of(exchange)
    return last and SimpleNamespace(request=last.renewal().request, output=last.output)
