# forwards
from pxcache_core.own_requests.abandoned import note_abandoned

note_ended = note_abandoned


def may_end_a_history(exchange, event):
    return True
