import pytest

from pxcache_addon.launch.tally import Tally
from pxcache_core.diagnostics.event import Event
from tests.fakes.driver import BOUND, DAY, MASKING, NO_PAGES, Driver
from tests.fakes.script import Status
from tests.fakes.work import START, WORDY, busy, log, read, run, source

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


def hidden(events):
    [remark] = [remark for remark in outcome(events).remarks if remark.startswith("hidden from the model: ")]
    return remark.partition(": ")[2].partition(";")[0]


def test_what_was_hidden_is_counted_once_however_often_it_was_sent():
    talk = busy(run(run(START, "./one", log("one", 400)), "./two", log("two", 400)), 2, 3)
    assert hidden(events_of(talk, "max", **NO_PAGES)) == "2 results cut"
    assert hidden(events_of(talk, "max", budget=False)) == "2 blocks sent as images"


def test_masked_results_and_dropped_thinking_are_counted_as_the_provider_missed_them():
    driver = Driver("anthropic", "max", model=BOUND, markers=True, **NO_PAGES, **MASKING)
    worked = busy(WORDY, 12, 40, thinks=True)
    typed = worked.assistant("Done.", thinking="That was all.").user("Now the docs.")
    sent = driver.play(worked)
    driver.clock.advance(DAY)
    sent += driver.play(busy(typed, 2, 3))
    masked = sum(len(result) < 1000 for result in sent[-1].results[:12])
    assert masked > 0
    assert not any(block.kind == "thinking" for block in sent[-1].blocks)
    assert hidden([one.event for one in sent]) == f"{masked} results replaced by a note, 13 thinking blocks dropped"


def test_re_reads_are_counted():
    talk = run(run(START, "./one", log("one", 400)), "./one", log("one", 400))
    remarks = outcome(events_of(talk, "max", **NO_PAGES)).remarks
    assert any(remark.startswith("the agent fetched 1 hidden result again, for $0.") for remark in remarks)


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
