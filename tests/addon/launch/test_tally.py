import pytest

from pxcache_addon.launch.tally import Tally
from pxcache_core.diagnostics.event import Event
from tests.fakes.driver import DAY, Driver
from tests.fakes.script import Status
from tests.fakes.work import WORDY, busy, read, source

QUIET = {"certificate_refused_hosts": [], "tunnelled_hosts": []}
REREAD = read(read(WORDY, "a.py", source(1)), "a.py", source(1))


def outcome(events, status=QUIET, **environ):
    tally = Tally()
    for event in events:
        tally.add(event)
    return tally.outcome(status, environ)


def events_of(talk, profile="lossless", **options):
    return [sent.event for sent in Driver("anthropic", profile, markers=True, **options).play(talk)]


def test_a_saving_and_a_miss_are_summed_up():
    driver = Driver("anthropic", "lossless", markers=True)
    events = [sent.event for sent in driver.play(REREAD)]
    driver.clock.advance(DAY)
    late = driver.send(busy(REREAD, 1)).event
    found = outcome([*events, late])
    assert found.headline.startswith("4 requests | cache hit ")
    assert " | 1 miss | net saving ~$0.0" in found.headline
    [remark] = found.remarks
    assert remark.startswith("miss at turn 4: entry expired")
    assert remark.endswith(f"`pxcache inspect {late.id}`")


def test_an_unpriced_model_has_a_share_but_no_money():
    assert outcome(events_of(REREAD, model="claude-next")).headline.endswith("% of the input bill, price unknown")


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        (lambda: events_of(REREAD, "observe"), "The profile is observe"),
        (lambda: [Driver().send(REREAD, signed=True).event], "--set pxcache_aws_resign=true"),
        (lambda: events_of(WORDY), "There was no tool output"),
        (lambda: events_of(busy(WORDY, 2, 3)), "left as it came: small 100%"),
        (lambda: [Driver().send(WORDY, Status(401)).event], "1 request failed (401)"),
        (lambda: [Event(id="a", time=0, kind="skipped", host="h", skipped="not JSON")], "went unread: not JSON"),
    ],
)
def test_no_saving_comes_with_its_reason(events, reason):
    [remark] = outcome(events()).remarks
    assert reason in remark


@pytest.mark.parametrize(
    ("status", "environ", "reason"),
    [
        ({"certificate_refused_hosts": ["api.openai.com"]}, {}, "certificate for api.openai.com"),
        ({"tunnelled_hosts": ["llm.corp"]}, {}, "unopened: llm.corp"),
        ({}, {"no_proxy": ".googleapis.com"}, "from the proxy: generativelanguage.googleapis.com."),
        ({}, {"OPENAI_BASE_URL": "http://ann:secret@localhost:8000/v1"}, "--set pxcache_hosts=localhost:8000"),
    ],
)
def test_no_traffic_comes_with_its_reason(status, environ, reason):
    [remark] = outcome([], QUIET | status, ANTHROPIC_BASE_URL="https://api.anthropic.com", **environ).remarks
    assert reason in remark
    assert "secret" not in remark
