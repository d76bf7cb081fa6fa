"""Each cause in each format where it can occur. What was lost is judged by the fake provider's own counts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest

from pxcache_core.diagnostics.causes import ADVICE, Cause
from pxcache_core.store.interface import MemoryLedger
from pxcache_core.store.records import FORMS
from tests.core.diagnostics.talks import RULES, answered, chat_usage, opened, prose, with_result, with_turns, worked
from tests.fakes import habits
from tests.fakes.conversation import FORMATS, TOOLS, Assistant, Tool, User, render
from tests.fakes.driver import DAY, Driver
from tests.fakes.script import Status

# Dollars lost on a million tokens: the input price times what a write costs over a read.
RATES = {"anthropic": 10 * 1.15, "chat": 5 * 1.15, "responses": 5 * 1.15, "gemini": 0.75 * 0.9}
OTHER_MODELS = {
    "anthropic": "claude-mythos-5",
    "chat": "gpt-5.5",
    "responses": "gpt-5.5",
    "gemini": "gemini-3.7-flash",
}
SETTINGS = {
    "anthropic": ("tool_choice", {"type": "any"}),
    "chat": ("reasoning_effort", "high"),
    "responses": ("prompt_cache_key", "another"),
    "gemini": ("toolConfig", {"functionCallingConfig": {"mode": "ANY"}}),
}
TALK = worked(opened(), 4)  # turns: the task, then four pairs of a call and its result
NEXT = worked(TALK)
SUMMARY = "This session is being continued from a previous conversation.\n" + prose("summary", 500)


def after(later, earlier=TALK):
    def story(driver):
        driver.play(earlier)
        return driver.send(later)

    return story


def dated(talk, day):
    return replace(talk, system=f"Today is 2027-01-{day}.\n{RULES}")


def dated_task(talk, day):
    return with_turns(talk, 0, 1, User(f"Today is 2027-01-{day}. Fix the parser."))


def switched_model(driver):
    driver.play(TALK)
    return driver.send(NEXT, model=OTHER_MODELS[driver.wire_format])


def changed_setting(driver):
    driver.play(TALK)
    if driver.wire_format == "gemini":  # the fake provider does not key on this
        evict(driver)
    return driver.send(NEXT, edit=lambda body: body.update([SETTINGS[driver.wire_format]]))


def paused(driver):
    driver.play(TALK)
    driver.clock.advance(DAY)
    return driver.send(NEXT)


def evict(driver):
    """Empty the provider's cache, with no time passing for pxcache."""
    driver.clock.advance(DAY)
    driver.judge.ask("/v1/messages", render(opened("Hello.", system=""), "anthropic").raw)
    driver.clock.advance(-DAY)


def evicted_but_for_the_head(driver):
    driver.play(TALK)
    evict(driver)
    other = driver.request(opened("Another task."))
    driver.judge.ask(other.path, other.raw)
    return driver.send(NEXT)


def unmarked(driver):
    driver.markers = False
    return after(NEXT)(driver)


def head_marked_only(driver):
    driver.markers = False
    driver.edit = lambda body: body["system"][0].update(cache_control={"type": "ephemeral"})
    return after(NEXT)(driver)


def long_turn(driver):
    return after(worked(TALK, 12, tokens=20))(driver)


def reminded(remind, talk=TALK, later=NEXT):
    def story(driver):
        driver.markers, driver.edit = False, remind
        return after(later, talk)(driver)

    return story


def marked_ahead_of_last_text(body):
    habits.remind_in_last_text(body)
    body["system"][0] |= habits.EPHEMERAL


def asked(*talks):
    def story(driver):
        driver.markers = False
        return [driver.send(replace(talk, tools=())) for talk in talks][-1]

    return story


def epoch(driver, *faults):
    driver.configure("lossless", mask=True, mask_window=3, expected_turns=100)
    for step in worked(opened(), 12, tokens=2500).steps():
        exchange = driver.prepare(step)
        began = exchange.changes.epoch
        for fault in faults if began else ():
            driver.deliver(exchange, fault)
            exchange = driver.prepare(step)
        sent = driver.deliver(exchange)
        if began:
            return sent
    raise AssertionError("no epoch began")


class ForgetfulLedger(MemoryLedger):
    forgets = False

    def read(self, keys):
        return super().read([key for key in keys if not (self.forgets and key.startswith(FORMS.prefix))])

    def add(self, scope, records):
        self.put(scope, records)
        return True


def forms_lost(driver):
    driver.ledger = ForgetfulLedger()
    driver.restart()
    driver.configure("lossless", budget=True)
    talk = worked(worked(opened(), tokens=4000), 3)
    driver.play(talk)
    driver.ledger.forgets = True
    driver.restart()
    driver.configure("observe")
    return driver.send(worked(talk))


@dataclass
class Case:
    name: str
    cause: Cause
    story: Callable
    place: tuple | None = None  # section, role, name and offset
    detail: str | None = None
    new_blocks: int = 2  # at the end of the last request
    formats: tuple = tuple(FORMATS)
    rates: dict | None = None


FIRST_RESULT = ("messages", "user", "Bash")
PLAIN_RATES = {"anthropic": 10 * 0.9, "chat": 5 * 0.9, "responses": 5 * 0.9, "gemini": 0.75 * 0.9}
CASES = [
    Case("date", Cause.CLOCK, after(dated(NEXT, 12), dated(TALK, 11)), ("system", "system", "", 18)),
    Case(
        "date in the first message",
        Cause.CLOCK,
        after(dated_task(NEXT, 12), dated_task(TALK, 11)),
        ("messages", "user", "", 18),
    ),
    Case(
        "id",
        Cause.CLOCK,
        after(replace(NEXT, system=f"Session id: b7\n{RULES}"), replace(TALK, system=f"Session id: a4\n{RULES}")),
        ("system", "system", "", 12),
    ),
    Case("rule", Cause.SYSTEM, after(replace(NEXT, system=f"PLAN ONLY.\n{RULES}")), ("system", "system", "", 0)),
    Case(
        "tool added",
        Cause.TOOLS_ADDED,
        after(replace(NEXT, tools=(*TOOLS, Tool("Fetch", "Get a page.")))),
        ("tools", "tool", "Fetch", 0),
        "Fetch",
    ),
    Case(
        "tool removed", Cause.TOOLS_REMOVED, after(replace(NEXT, tools=TOOLS[:3])), ("tools", "tool", "Grep", 0), "Grep"
    ),
    Case(
        "tool described anew",
        Cause.TOOLS_CHANGED,
        after(replace(NEXT, tools=(TOOLS[0], replace(TOOLS[1], description="Change a file."), *TOOLS[2:]))),
        ("tools", "tool", "Edit"),
        "Edit",
    ),
    Case(
        "tool moved",
        Cause.TOOLS_REORDERED,
        after(replace(NEXT, tools=(TOOLS[3], *TOOLS[:3]))),
        ("tools", "tool", "Grep", 0),
        "Grep",
    ),
    Case("result cut", Cause.HISTORY_EDITED, after(with_result(NEXT, 2, lambda text: text[:40])), (*FIRST_RESULT, 40)),
    Case(
        "turn put in",
        Cause.HISTORY_INSERTED,
        after(with_turns(NEXT, 3, 3, Assistant("Noted."), User("Mind the tests."))),
        ("messages", "assistant", "", 0),
    ),
    Case(
        "old rounds dropped",
        Cause.HISTORY_COMPACTED,
        after(with_turns(NEXT, 1, 5)),
        ("messages", "assistant", "Bash", 0),
    ),
    Case("summary", Cause.HISTORY_COMPACTED, after(opened(SUMMARY)), ("messages", "user", "", 0), new_blocks=0),
    Case("model", Cause.MODEL, switched_model, rates=RATES | {"chat": 5 * 0.9, "responses": 5 * 0.9}),
    Case("setting", Cause.SETTING, changed_setting),
    Case("pause", Cause.EXPIRED, paused, detail="idle for 1440 min"),
    Case(
        "short",
        Cause.TOO_SHORT,
        after(worked(opened(system=RULES[:900]), tokens=10), opened(system=RULES[:900])),
        rates=PLAIN_RATES,
    ),
    Case("no marker", Cause.NO_BREAKPOINT, unmarked, formats=("anthropic",), rates=PLAIN_RATES),
    Case("history unmarked", Cause.NO_BREAKPOINT, head_marked_only, formats=("anthropic",), rates=PLAIN_RATES),
    Case("long turn", Cause.LOOKBACK, long_turn, new_blocks=24, formats=("anthropic",)),
    Case(
        "marked reminder",
        Cause.MOVING_MARKER,
        reminded(habits.remind_in_marked_block),
        ("messages", "user", "", 0),
        new_blocks=3,
        formats=("anthropic",),
    ),
    Case(
        "reminder in the task",
        Cause.REMINDER_IN_BLOCK,
        reminded(marked_ahead_of_last_text, opened(SUMMARY), opened(SUMMARY).assistant("Done.").user("Why?")),
        ("messages", "user", "", len(SUMMARY)),
        formats=("anthropic",),
        rates=PLAIN_RATES,
    ),
    *(
        Case(name, cause, asked(*map(talk, "AB")), place, new_blocks=new, formats=("anthropic",), rates=PLAIN_RATES)
        for name, cause, talk, place, new in [
            ("questions", Cause.SHARED_UNMARKED, opened, ("messages", "user", "", 0), 1),
            (
                "one block",
                Cause.SHARED_IN_BLOCK,
                lambda n: opened(RULES + n, ""),
                ("messages", "user", "", len(RULES)),
                0,
            ),
            ("name first", Cause.SHARED_BEHIND_CHANGE, lambda n: opened(n, n + RULES), ("system", "system", "", 0), 1),
        ]
    ),
    Case("masking", Cause.EPOCH, epoch, FIRST_RESULT),
    Case("masking after a 529", Cause.EPOCH, lambda driver: epoch(driver, Status(529)), FIRST_RESULT),
    Case("forms lost", Cause.OWN_FAULT, forms_lost, FIRST_RESULT),
    Case("eviction", Cause.UNEXPLAINED, evicted_but_for_the_head),
]


@pytest.mark.parametrize(
    ("case", "wire_format"),
    [pytest.param(case, name, id=f"{case.name}-{name}") for case in CASES for name in case.formats],
)
def test_a_miss_has_its_cause_place_and_price(case, wire_format):
    sent = case.story(Driver(wire_format, "observe", markers=wire_format == "anthropic"))

    miss = sent.event.miss
    assert miss.cause is case.cause
    assert miss.advice == ADVICE[case.cause]
    assert case.detail in (None, miss.detail)
    place = miss.place and (miss.place.section, miss.place.role, miss.place.name, miss.place.offset)
    assert (place and place[: len(case.place or ())]) == case.place
    resent = sum(block.tokens for block in sent.blocks[: len(sent.blocks) - case.new_blocks])
    assert miss.lost_tokens == pytest.approx(resent - sent.seen.usage.read, rel=0.05)
    assert miss.lost_usd == pytest.approx(miss.lost_tokens * (case.rates or RATES)[wire_format] / 1e6)
    # Gemini leaves out a count of zero.
    assert miss.basis == "reported"


def test_the_table_holds_every_cause():
    tested_apart = {Cause.HEAD, Cause.REASONING_DROPPED, Cause.EARLY_EXPIRY, Cause.PROVIDER_MISSED}
    assert {case.cause for case in CASES} | tested_apart == set(Cause) == set(ADVICE)


def test_the_tokens_lost_by_an_unchanged_prefix_are_exactly_those_that_the_provider_counted():
    driver = Driver("anthropic", "observe", markers=True)
    earlier = driver.play(TALK)[-1]
    driver.clock.advance(301)

    assert driver.send(NEXT).event.miss.lost_tokens == earlier.seen.usage.total


def test_a_longer_lifetime_outlasts_a_pause_and_makes_a_miss_dearer():
    def for_an_hour(body):
        for block in (body["system"][-1], body["messages"][-1]["content"][-1]):
            block["cache_control"]["ttl"] = "1h"

    driver = Driver("anthropic", "observe", markers=True, edit=for_an_hour)
    driver.play(TALK)
    driver.clock.advance(3000)
    assert driver.send(NEXT).event.miss is None

    driver.clock.advance(3601)
    miss = driver.send(worked(NEXT)).event.miss
    assert (miss.cause, miss.lost_usd) == (Cause.EXPIRED, pytest.approx(miss.lost_tokens * 10 * 1.9 / 1e6))


def test_an_expired_entry_is_the_cause_even_if_the_date_changed_too():
    driver = Driver("anthropic", "observe", markers=True)
    driver.play(dated(TALK, 11))
    driver.clock.advance(DAY)
    event = driver.send(dated(NEXT, 12)).event

    assert (event.miss.cause, event.divergence.section) == (Cause.EXPIRED, "system")


@pytest.mark.parametrize("wire_format", FORMATS)
def test_what_was_repaired_is_a_divergence_but_not_the_cause(wire_format):
    driver = Driver(wire_format, "lossless", markers=wire_format == "anthropic")
    driver.play(dated(TALK, 11))
    disturbed = replace(dated(NEXT, 12), tools=TOOLS[::-1])
    repaired = driver.send(disturbed).event
    assert (repaired.divergence.section, repaired.static_prefix_held, repaired.miss) == ("tools", False, None)

    edited = with_result(replace(worked(disturbed), tools=TOOLS), 2, lambda text: text[:40])
    event = driver.send(edited).event
    assert event.divergence.section == "tools"
    assert (event.miss.cause, event.miss.place.section, event.miss.place.offset) == (
        Cause.HISTORY_EDITED,
        "messages",
        40,
    )


def test_a_new_rule_is_the_cause_where_reordered_tools_were_repaired():
    driver = Driver("anthropic", "lossless", markers=True)
    driver.play(TALK)
    miss = driver.send(replace(NEXT, tools=TOOLS[::-1], system=f"{RULES} Plan only.")).event.miss

    assert (miss.cause, miss.place.section, miss.place.offset) == (Cause.SYSTEM, "system", len(RULES))


def test_a_prefix_that_pxcache_made_too_short_says_so():
    driver = Driver("gemini", "lossless", budget=True)
    miss = driver.play(worked(worked(opened(system="Be brief."), tokens=9000), tokens=10))[-1].event.miss

    assert miss.detail == "the minimum is 4,096 tokens, which only the client's own request had reached"


def test_claude_over_chat_completions_needs_markers_too():
    driver = Driver("chat", "observe", model="anthropic/claude-fable-5", host="openrouter.ai")
    answered(driver, TALK, chat_usage(11_000, 0))
    miss = answered(driver, NEXT, chat_usage(12_500, 0)).miss
    assert (miss.cause, miss.lost_tokens, miss.lost_usd) == (Cause.NO_BREAKPOINT, 11_000, pytest.approx(0.099))


def test_openai_s_explicit_mode_caches_nothing_without_a_marker():
    def explicit(body):
        body["prompt_cache_options"] = {"mode": "explicit"}

    driver = Driver("chat", "observe", model="gpt-5.6-sol", edit=explicit)
    assert answered(driver, TALK, chat_usage(11_000, 0)).cache_expires is None
    miss = answered(driver, NEXT, chat_usage(12_500, 0)).miss
    assert (miss.cause, miss.detail) == (Cause.NO_BREAKPOINT, "prompt_cache_options.mode is explicit")
    assert (miss.lost_tokens, miss.lost_usd) == (11_000, pytest.approx(11_000 * 0.9 * 5 / 1e6))


def test_claude_over_chat_completions_has_a_look_back_too():
    def mark(body):
        last = body["messages"][-1]
        last["content"] = [{"type": "text", "text": last["content"], "cache_control": {"type": "ephemeral"}}]

    driver = Driver("chat", "observe", model="anthropic/claude-fable-5", host="openrouter.ai", edit=mark)
    answered(driver, TALK, chat_usage(11_000, 0))
    miss = answered(driver, worked(TALK, 12, tokens=20), chat_usage(11_500, 0)).miss
    assert (miss.cause, miss.lost_tokens, miss.lost_usd) == (Cause.LOOKBACK, 11_000, pytest.approx(0.099))


def test_an_unpriced_model_loses_tokens_but_no_known_money():
    driver = Driver("chat", "observe", model="home-made", host="localhost")
    answered(driver, TALK, chat_usage(11_000, 0))
    miss = answered(driver, NEXT, chat_usage(12_500, 0)).miss

    assert (miss.cause, miss.lost_tokens, miss.lost_usd) == (Cause.UNEXPLAINED, 11_000, None)


def test_a_provider_that_counts_less_at_a_new_prompt_has_left_out_reasoning():
    driver = Driver("responses", "observe", model="gpt-5.5")
    talk = worked(opened().then(Assistant("Let me look.", thinking="Where is it?")).user("Go on."), 4)
    answered(driver, talk, {"input_tokens": 15_000, "input_tokens_details": {"cached_tokens": 0}})
    later = talk.assistant("Done.").user("Thanks. Now the lexer.")
    miss = answered(driver, later, {"input_tokens": 12_000, "input_tokens_details": {"cached_tokens": 6000}}).miss

    assert (miss.cause, miss.certainty) == (Cause.REASONING_DROPPED, "likely")


@pytest.mark.parametrize(
    ("pause", "read", "cause"),
    [(600, 0, Cause.EARLY_EXPIRY), (600, 8000, Cause.UNEXPLAINED), (60, 0, Cause.UNEXPLAINED)],
)
def test_openai_may_drop_an_entry_before_its_lifetime_ends(pause, read, cause):
    driver = Driver("chat", "observe")
    answered(driver, TALK, chat_usage(11_000, 0))
    driver.clock.advance(pause)
    assert answered(driver, NEXT, chat_usage(12_500, read)).miss.cause is cause


def test_a_provider_that_counts_less_than_before_has_compacted_the_history():
    driver = Driver("chat", "observe")
    answered(driver, TALK, chat_usage(11_000, 0))
    miss = answered(driver, NEXT, chat_usage(8000, 5000)).miss

    assert (miss.cause, miss.lost_tokens) == (Cause.HISTORY_COMPACTED, 3000)
    assert miss.detail.startswith("by the provider")


@pytest.mark.parametrize(("host", "cause"), [("gateway.test", Cause.CLOCK), ("api.anthropic.com", Cause.UNEXPLAINED)])
def test_the_billing_line_is_blamed_only_for_a_real_miss_on_a_host_that_keeps_it(host, cause):
    driver = Driver("anthropic", "observe", host=host, markers=True)

    def send(talk, read, written):
        line = {"type": "text", "text": f"x-anthropic-billing-header: cch={len(talk.turns)}"}
        usage = {"input_tokens": 0, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        return answered(driver, talk, usage, edit=lambda body: body["system"].insert(0, line))

    send(TALK, 0, 11_000)
    hit = send(NEXT, 11_000, 1500)
    assert (hit.relation, hit.miss) == ("extends", None)
    assert send(worked(NEXT), 0, 14_000).miss.cause is cause


@pytest.mark.parametrize(
    ("wire_format", "usage", "diagnosis"),
    [
        (
            "anthropic",
            {"input_tokens": 11_000, "cache_read_input_tokens": 0},
            {"diagnostics": {"cache_miss_reason": {"type": "tools_changed", "cache_missed_input_tokens": 9000}}},
        ),
        (
            "responses",
            {"input_tokens": 11_000, "input_tokens_details": {"cached_tokens": 0}},
            {"prompt_cache_diagnostics": {"type": "cache_miss", "reason": "tools_changed"}},
        ),
    ],
)
def test_the_provider_s_diagnosis_stands_beside_ours(wire_format, usage, diagnosis):
    driver = Driver(wire_format, "observe", markers=True)
    driver.play(TALK)
    event = answered(driver, replace(NEXT, tools=TOOLS[1:]), usage, diagnosis)

    assert (event.miss.cause, event.provider_diagnosis) == (Cause.TOOLS_REMOVED, "tools_changed")


def test_a_chat_with_prefills_lacks_a_first_marker_and_nothing_has_expired():
    driver = Driver(edit=lambda body: body["messages"].append({"role": "assistant", "content": "{"}))
    assert driver.play(habits.chatting(1))[-1].event.miss.cause is Cause.NO_BREAKPOINT
