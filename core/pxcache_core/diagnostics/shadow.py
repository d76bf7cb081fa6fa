# forwards
from pxcache_core.own_requests import shadow
from pxcache_core.own_requests.shadow import compare as compare


def obstacle(*arguments):
    return shadow.obstacle(*arguments) or ""
