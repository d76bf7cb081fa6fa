"""Replies as providers and gateways really word them, through the engine. Each right value is worked out in its test.

Claude Fable 5 costs $10 a million and $50 for output; a read costs 0.1 and a write 1.25.
"""

import pytest

from pxcache_core.diagnostics.causes import Cause
from tests.core.diagnostics.talks import answered, chat_usage, opened, prose, worked
from tests.core.formats.test_usage import chat, claude, gemini, responses
from tests.fakes.driver import HOUR, Driver

FIRST, SECOND, THIRD = worked(opened(), 2).steps()
MASKING = {"mask": True, "mask_window": 2, "expected_turns": 1}  # so that only a cold cache brings an epoch


@pytest.fixture
def fable():
    driver = Driver("anthropic", "observe", model="claude-fable-5", markers=True)
    answered(driver, FIRST, claude(0, 0, 8000, 10))
    return driver


def passes(*each):
    """Anthropic's usage, whose own counts add up the `message` passes alone."""
    messages = [one for one in each if one.get("type", "message") == "message"]
    summed = {field: sum(one[field] for one in messages) for field in claude(0, 0, 0, 0)}
    return summed | {"iterations": [{"type": "message"} | one for one in each]}


def test_a_compaction_pass_is_billed_and_the_next_turn_is_no_miss(fable):
    event = answered(fable, SECOND, passes(claude(55_000, 0, 0, 2000, type="compaction"), claude(900, 7000, 0, 100)))
    assert (event.bill.billed_tokens, event.usage.input) == (62_900, 7900)
    assert (event.bill.billed_usd, event.bill.output_usd) == pytest.approx((0.566, 0.105))
    assert (event.miss.cause, event.miss.detail) == (Cause.HISTORY_COMPACTED, "by the provider")
    assert answered(fable, THIRD, claude(0, 7000, 3000, 10)).miss is None


@pytest.mark.parametrize(
    ("cached", "usd"), [({}, 0.559), ({"cache_read_input_tokens": 7000, "cache_creation_input_tokens": 0}, 0.566)]
)
def test_passes_that_list_no_cache_counts_are_billed_with_those_of_the_reply(fable, cached, usd):
    message = {"input_tokens": 900, "output_tokens": 100}
    iterations = [{"type": "compaction", "input_tokens": 55_000, "output_tokens": 2000}, {"type": "message"} | message]
    bill = answered(fable, SECOND, message | cached | {"iterations": iterations}).bill
    assert (bill.billed_usd, bill.output_usd) == pytest.approx((usd, 0.105))


def test_what_was_cut_ahead_of_the_provider_s_summary_saves_nothing():
    def summarised(body):
        body["messages"][-2]["content"].insert(0, {"type": "compaction", "content": "The parser is half fixed."})

    driver, talk = Driver("anthropic", "lossless", markers=True, budget=True), worked(opened(), tokens=9000)
    assert driver.play(talk)[-1].event.bill.saved_tokens > 4000
    bill = answered(driver, worked(talk, tokens=100), claude(0, 5000, 300, 10), edit=summarised).bill
    assert (bill.saved_tokens, bill.saved_usd) == (0, 0)


def test_an_advisor_is_billed_at_its_own_model_s_price(fable):
    advice = claude(20_000, 0, 0, 1000, type="advisor_message", model="claude-opus-5")  # $5 and $25
    event = answered(fable, SECOND, passes(claude(0, 8000, 2000, 50), advice, claude(1000, 10_000, 0, 50)))
    assert (event.bill.billed_usd, event.bill.output_usd) == pytest.approx((0.033 + 0.1 + 0.02, 0.005 + 0.025))
    assert (event.hit_rate, event.miss) == (0.8, None)
    assert answered(fable, THIRD, claude(0, 10_000, 3000, 10)).miss is None


@pytest.mark.parametrize(
    ("size", "read", "lost"), [(32_000, 30_000, None), (32_000, 0, 30_000), (12_000, 10_000, None)]
)
def test_after_a_search_the_last_pass_is_what_can_be_lost(fable, size, read, lost):
    event = answered(fable, SECOND, passes(claude(0, 8000, 2000, 50), claude(0, 10_000, 20_000, 50)))
    assert (event.bill.billed_usd, event.miss) == (pytest.approx(0.033 + 0.26), None)
    miss = answered(fable, THIRD, claude(0, read, size - read, 10)).miss
    assert (miss and miss.lost_tokens) == lost


def test_counts_that_add_up_a_search_s_passes_are_billed_and_are_no_size():
    driver = Driver("anthropic", "observe", model="claude-fable-5", markers=True)
    before = driver.send(FIRST).event
    size = before.usage.input
    searched = claude(9000, 2 * size + 1500, 1500, 100, server_tool_use={"web_search_requests": 1})
    event = answered(driver, SECOND, searched)
    assert (event.bill.billed_units, event.miss) == (pytest.approx(9000 + (2 * size + 1500) / 10 + 1875), None)
    assert event.chars_per_token["static"] == before.chars_per_token["static"]
    assert answered(driver, THIRD, claude(0, size + 1500, 6000, 10)).miss is None


def test_an_expiry_is_not_hidden_by_a_search_that_reads_what_its_first_pass_wrote(fable):
    fable.clock.advance(HOUR)
    event = answered(fable, SECOND, claude(9000, 10_000, 10_000, 100, server_tool_use={"web_search_requests": 1}))
    assert (event.miss.cause, event.miss.basis) == (Cause.EXPIRED, "estimated")


@pytest.mark.parametrize(
    ("wire_format", "model", "reply", "input_usd", "output_usd"),
    [
        ("chat", "gpt-5.5", {"x_groq": {"usage": chat(10_000, 8000, 100)}}, 0.014, 0.003),
        ("chat", "claude-fable-5", {"usage": chat(10_000, 10_000, 100, cache_write_tokens=2000)}, 0.033, 0.005),
        ("gemini", "gemini-3.1-pro", gemini(10_000, None, 100), 0.02, 0.0012),
        ("gemini", "gemini-3.1-pro", gemini(10_000, 8000, 100, toolUsePromptTokenCount=5000), 0.0156, 0.0012),
        ("gemini", "gemini-3.1-pro-preview-customtools", gemini(10_000, None, 100), 0.02, 0.0012),
        ("chat", "gpt-5.5", {"usage": chat(10_000, 8000, 100), "service_tier": "priority"}, 0.035, 0.0075),
        ("responses", "gpt-5.5", {"usage": responses(10_000, 8000, 100), "service_tier": "flex"}, 0.007, 0.0015),
        ("anthropic", "claude-fable-5", {"usage": claude(0, 8000, 2000, 100, speed="fast")}, 0.066, 0.01),
        ("anthropic", "claude-fable-5", {"usage": claude(0, 8000, 2000, 100, inference_geo="us")}, 0.0363, 0.0055),
    ],
)
def test_a_warm_turn_is_billed_as_its_reply_says(wire_format, model, reply, input_usd, output_usd):
    driver = Driver(wire_format, "observe", model=model)
    driver.send(FIRST)
    bill = answered(driver, SECOND, None, reply).bill
    assert (bill.billed_basis, bill.saved_usd) == ("reported", 0)
    assert (bill.billed_usd, bill.output_usd) == pytest.approx((input_usd, output_usd))


def test_a_miss_is_priced_at_its_tier(fable):
    assert answered(fable, SECOND, claude(0, 0, 10_000, 10, speed="fast")).miss.lost_usd == pytest.approx(
        8000 * 1.15 * 20e-6
    )


def test_a_write_whose_lifetime_the_reply_leaves_out_has_that_of_its_markers():
    def for_an_hour(body):
        body["cache_control"] = {"type": "ephemeral", "ttl": "1h"}

    driver = Driver("anthropic", "observe", model="claude-fable-5", edit=for_an_hour)
    assert answered(driver, FIRST, claude(0, 0, 8000, 10)).bill.billed_units == 16_000


@pytest.mark.parametrize(("hours", "cause"), [(11, None), (13, Cause.EXPIRED)])
def test_openai_s_12_hour_lifetime_has_its_own_price_and_expiry(hours, cause):
    def for_12_hours(body):
        body["prompt_cache_options"] = {"ttl": "12h"}

    driver = Driver("responses", "lossless", model="gpt-6-astra", edit=for_12_hours, **MASKING)
    first = answered(
        driver, talk := worked(opened(), 9), responses(20_000, 0, 10, cache_write_tokens=20_000), bypass=True
    )
    assert (first.bill.billed_usd, first.cache_expires - first.time) == (pytest.approx(0.2 * 2.5), 12 * HOUR)
    driver.clock.advance(hours * HOUR)
    usage = (
        responses(8000, 0, 10, cache_write_tokens=8000)
        if cause
        else responses(21_500, 20_000, 10, cache_write_tokens=1500)
    )
    event = answered(driver, worked(talk), usage)
    assert (event.miss and event.miss.cause, bool(event.epoch)) == (cause, bool(cause))
    assert event.bill.direct_units - event.bill.billed_units == pytest.approx(2.5 * event.bill.saved_tokens)


def paused(wire_format, model, seconds, **options):
    """A conversation that the planner will think cold, its next request, and what the client's last one cached."""
    driver = Driver(wire_format, "lossless", model=model, markers=wire_format == "anthropic", **MASKING | options)
    talk = worked(opened(), 9)
    size = driver.play(talk)[-1].seen.usage.total
    driver.clock.advance(seconds)
    return driver, worked(talk), size


def assert_a_loss(event, size):
    assert event.epoch.trigger == "cold"
    assert event.bill.direct_units == pytest.approx(0.1 * size + 1500, rel=0.2)  # it would have read all but a turn
    assert event.bill.saved_usd < 0


def test_a_cold_epoch_is_a_loss_if_the_provider_still_had_the_entry():
    driver, talk, size = paused("chat", "gpt-5.5", 45 * 60)  # the fake provider keeps an entry for an hour
    event = driver.send(talk).event
    assert_a_loss(event, size)
    assert event.miss.cause == Cause.EPOCH
    assert event.cache_expires - event.time == 30 * 60


def test_a_cold_epoch_is_a_saving_if_the_entry_was_gone():
    driver, talk, _ = paused("chat", "gpt-5.5", 2 * HOUR)
    event = driver.send(talk).event
    assert (event.epoch.trigger, event.miss.cause) == ("cold", Cause.EXPIRED)
    assert event.bill.direct_units - event.bill.billed_units == event.bill.saved_tokens > 5000


@pytest.mark.parametrize(("wire_format", "model"), [("chat", "gpt-5.5"), ("anthropic", "claude-fable-5")])
def test_a_head_that_another_conversation_kept_warm_shows_nothing_of_the_entry(wire_format, model):
    driver, talk, _ = paused(wire_format, model, 2 * HOUR)
    driver.send(opened("Another task."))
    event = driver.send(talk).event
    assert event.usage.read > 4000
    assert (event.epoch.trigger, event.miss.cause) == ("cold", Cause.EXPIRED)
    assert event.bill.saved_usd > 0


@pytest.mark.parametrize(("wire_format", "model"), [("chat", "gpt-5.5"), ("anthropic", "claude-fable-5")])
@pytest.mark.parametrize("seconds", [0, 2 * HOUR])
def test_an_epoch_in_a_conversation_that_began_without_pxcache_is_a_loss_while_that_is_warm(
    wire_format, model, seconds
):
    driver = Driver(wire_format, "lossless", model=model, markers=wire_format == "anthropic", **MASKING)
    direct = driver.request(talk := worked(opened(), 9))
    size = driver.judge.ask(direct.path, direct.raw).usage.total
    driver.clock.advance(seconds)
    event = driver.send(worked(talk)).event
    if seconds:
        assert event.bill.saved_usd > 0
    else:
        assert_a_loss(event, size)


@pytest.mark.parametrize(
    ("wire_format", "model", "other"),
    [("chat", "gpt-5.5", "gpt-5.4"), ("anthropic", "claude-fable-5", "claude-opus-5")],
)
def test_the_client_would_have_read_what_it_left_with_a_model_that_it_returns_to(wire_format, model, other):
    driver, talk, size = paused(wire_format, model, 0)
    assert driver.send(talk, model=other).event.bill.saved_usd > 0
    bill = driver.send(worked(talk), model=model).event.bill
    assert bill.direct_units == pytest.approx(0.1 * size + 3400, rel=0.2)  # and not the 20,000 of a cold cache


@pytest.mark.parametrize("seconds", [0, HOUR])
@pytest.mark.parametrize("talk", [FIRST, THIRD], ids=["an opening", "a later turn"])
def test_the_same_prompt_under_another_key_is_no_miss(talk, seconds):
    driver, cold = Driver("anthropic", "observe", markers=True), claude(0, 0, 8000, 10)
    answered(driver, talk, cold, credential="one")
    driver.clock.advance(seconds)
    assert answered(driver, talk, cold, credential="two").miss is None
    assert answered(driver, talk, cold, credential="two").miss.cause == Cause.UNEXPLAINED


def test_the_same_prompt_under_another_cache_key_or_on_another_host_is_no_miss():
    driver, cold = Driver("chat", "observe", model="gpt-5.5"), chat_usage(8000, 0)
    answered(driver, THIRD, cold)
    assert answered(driver, THIRD, cold, edit=lambda body: body.update(prompt_cache_key="b")).miss is None
    driver.host = "example.openai.azure.com"
    assert answered(driver, THIRD, cold, edit=lambda body: body.update(prompt_cache_key="b")).miss is None


@pytest.mark.parametrize(("seconds", "cause"), [(0, None), (HOUR, Cause.EXPIRED)])
def test_a_conversation_whose_login_is_renewed_keeps_the_misses_that_have_a_cause(fable, seconds, cause):
    fable.clock.advance(seconds)
    miss = answered(fable, SECOND, claude(0, 0, 10_000, 10), credential="renewed").miss
    assert (miss and miss.cause) == cause


def test_a_host_that_counts_no_writes_is_not_taken_to_have_cached_nothing():
    driver = Driver("responses", "lossless", model="gpt-6.3-astra", host="chatgpt.com", **MASKING)
    talk = worked(opened(), 9)
    size = driver.play(talk)[-1].seen.usage.total
    evicted = answered(driver, talk := worked(talk), responses(size + 1500, 0, 10, cache_write_tokens=0))
    after = answered(driver, worked(talk), responses(size + 3000, size + 1500, 10, cache_write_tokens=0))
    assert (evicted.miss.cause, after.epoch, after.miss) == (Cause.UNEXPLAINED, None, None)


@pytest.mark.parametrize("details", [{"cache_write_tokens": 0}, {}])
def test_writes_that_a_host_does_not_count_are_no_saving(details):
    driver = Driver("responses", "lossless", model="gpt-6.3-astra", host="chatgpt.com", budget=True)
    answered(driver, opened(), responses(5000, 0, 10, **details))
    talk = opened().tool("Bash", {"command": "make"}, prose("log", 9000))
    bill = answered(driver, talk, responses(8000, 5000, 10, **details)).bill
    assert bill.direct_units - bill.billed_units == pytest.approx(bill.saved_tokens, rel=0.05)
