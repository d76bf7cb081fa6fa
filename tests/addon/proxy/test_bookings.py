import threading
from concurrent import futures

import pytest

from pxcache_addon.proxy.bookings import Booking
from tests.fakes.driver import Driver
from tests.fakes.habits import document, questions


@pytest.mark.parametrize(("credential", "waits"), [("mine", True), ("another's", False)])
def test_a_one_shot_request_is_booked_after_the_one_that_it_is_compared_with(credential, waits):
    driver, (one, two) = Driver(profile="observe"), questions(document(), 2)
    begun, may_end = threading.Event(), threading.Event()
    slow = Booking(lambda: (begun.set(), may_end.wait(60)), driver.prepare(one, credential="mine"))
    quick = Booking(may_end.is_set, driver.prepare(two, credential=credential))
    with futures.ThreadPoolExecutor() as threads:
        threads.submit(slow.run)
        begun.wait(60)
        futures.wait([threads.submit(quick.run_after, [slow])], timeout=0.2 if waits else 30)
        may_end.set()
    assert quick.report.result() is waits
