"""What renewals cost when things go wrong, as the provider bills them. They fall due together, when a test says so."""

import gzip
import itertools
import json
import threading
from dataclasses import replace

import pytest
from click.testing import CliRunner

from pxcache_addon.cli import main
from pxcache_addon.demo.cache import Usage
from tests.fakes.conversation import Conversation, render
from tests.fakes.habits import remind_in_block
from tests.fakes.renewing import WITH_KEY, billed_usd, cheap_to_renew, converse, renewals, renewed, talks
from tests.fakes.script import PATIENCE, Die, Hold, Reply
from tests.fakes.tenants import post, through
from tests.fakes.work import WORDY, busy, prose

PRICE = 500  # so that writing one of these short conversations costs about a dollar


@pytest.fixture
def proxy(proxy, tmp_path):
    proxy.set(pxcache_dir=cheap_to_renew(tmp_path / "dear", "5m", PRICE), pxcache_keep_alive_pause_renewals=3)
    proxy.do("hold_renewals")
    return proxy


@pytest.fixture
def tamper(provider, monkeypatch):
    """`tamper(change)` has the provider call `change(seen)` on each renewal that it has billed, before it replies."""

    def install(change, usual=provider.ask):
        def ask(path, body, headers):
            seen = usual(path, body, headers)
            if seen.body["max_tokens"] <= 1:
                change(seen)
            return seen

        monkeypatch.setattr(provider, "ask", ask)

    return install


def let_time_pass(proxy):
    proxy.do("release_renewals")
    proxy.do("heal")
    proxy.do("hold_renewals")


def own_key(number):
    return {"x-api-key": f"key-{number}"}


def pxcache(proxy, *arguments):
    result = CliRunner().invoke(main, [*arguments, "--dir", str(proxy.state_dir)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def reported_usd(proxy):
    proxy.do("store_events")
    return json.loads(pxcache(proxy, "report", "--json"))["renewals"]["spent"]["usd"]


def bill(provider):
    return sum(billed_usd(seen, PRICE) for seen in renewals(provider))


def rewrite(seen, usage=None, reply=None):
    seen.usage = usage or seen.usage
    seen.reply = reply or seen.reply
    seen.response = seen.format.write(0, seen.prompt, seen.reply, seen.usage)


def refuse(seen, status):
    seen.status, seen.response = status, seen.format.error(status, "Scripted failure")


def test_a_client_with_reminders_holds_one_request_and_pushes_no_other_out(proxy, provider, clients):
    proxy.set(pxcache_keep_alive_mb=1, pxcache_keep_alive=1, pxcache_keep_alive_pause_usd="20")
    converse(clients, "idle")
    for talk in busy(WORDY, 8).steps():
        request = render(talk, "anthropic", markers=True)
        remind_in_block(request.body)
        request.body["metadata"] = {"user_id": "x" * 2**18}
        clients.post(request, headers=WITH_KEY)
        proxy.do("catch_up")
    let_time_pass(proxy)
    assert (len(renewed(provider)), renewed(provider).count("idle")) == (2, 1)


def test_one_miss_stops_the_other_renewals_with_its_key(proxy, provider, clients):
    for number in range(40):
        converse(clients, f"idle{number}")
    provider.forget_cache()
    let_time_pass(proxy)
    converse(clients, "later")
    converse(clients, "another", own_key(1))
    let_time_pass(proxy)
    assert renewed(provider)[1:] == ["another"] * 3
    assert reported_usd(proxy) == pytest.approx(bill(provider))
    proxy.wait_for_console("warning: a renewal at localhost found its cache entry gone")


def test_the_days_cap_holds_when_renewals_miss_side_by_side(proxy, provider, clients, tamper, tmp_path):
    folder = cheap_to_renew(tmp_path / "first party", "5m", PRICE)
    with (folder / "models.toml").open("a") as table:
        table.write("[hosts.localhost]\nfirst_party = true\n")
    proxy.set(pxcache_dir=folder, pxcache_keep_alive_day_usd="8")
    converse(clients, "hit")
    let_time_pass(proxy)
    for number in range(40):
        converse(clients, f"idle{number}", own_key(number))
    provider.forget_cache()
    together = threading.Barrier(5, timeout=PATIENCE)
    tamper(lambda seen: seen in renewals(provider)[3:8] and together.wait())
    let_time_pass(proxy)
    assert 7 < bill(provider) <= 8
    proxy.wait_for_console("cap for the day")


def test_many_open_pauses_are_no_loss_and_wait_for_each_others_reservations(proxy, provider, clients):
    proxy.set(pxcache_keep_alive_day_usd="4", pxcache_keep_alive_pause_renewals=1)
    names = [f"tool{number:02}" for number in range(30)]
    for name in names:
        converse(clients, name)
    let_time_pass(proxy)
    assert sorted(renewed(provider)) == names
    assert "warning" not in proxy.whole_console()


def test_no_renewal_is_sent_whose_miss_would_pass_the_cap_for_a_pause(proxy, provider, clients):
    converse(clients, "within")
    converse(clients, "beyond", system=prose("long", 300))
    let_time_pass(proxy)
    assert provider.requests[3].usage.total * 1.25 * PRICE / 1e6 > 2
    assert renewed(provider) == ["within"] * 3


def hold(seen):
    seen.action = Hold()


def break_off(seen):
    seen.action = Die()


def omit_usage(seen):
    del seen.response["usage"]


def pad_past_the_size_limit(seen):
    seen.response = json.dumps(seen.response).encode() + b" " * 2**25


@pytest.mark.parametrize(
    "fault",
    [
        hold,
        break_off,
        omit_usage,
        pad_past_the_size_limit,
        lambda seen: refuse(seen, 504),
        lambda seen: refuse(seen, 502),
    ],
)
def test_a_renewal_of_unknown_cost_counts_at_its_worst_and_is_not_repeated(proxy, provider, clients, tamper, fault):
    if fault is hold:
        proxy.do("assign", "pxcache_addon.proxy.outbound:TIMEOUT_S", 1)
    tamper(fault)
    for pause in range(2):
        for number in range(3):
            converse(clients, f"idle{pause}{number}", own_key(number))
        provider.forget_cache()
        let_time_pass(proxy)
    assert len(renewals(provider)) == 1
    assert 0.9 < bill(provider) <= reported_usd(proxy)


def test_a_compressed_reply_is_read_under_the_limits_of_any_other(proxy, provider, clients, tamper):
    def swell(seen):
        seen.response = gzip.compress(json.dumps(seen.response).encode() + b" " * 2**24)

    converse(clients, "idle")
    provider.reply_headers = {"content-encoding": "gzip"}
    tamper(swell)
    let_time_pass(proxy)
    assert len(renewals(provider)) == 1
    assert proxy.events(3)[-1]["bill"]["billed_basis"] == "estimated"


def test_a_renewal_that_reached_nobody_costs_nothing(proxy, provider, clients):
    converse(clients, "idle")
    provider.__exit__(None, None, None)
    let_time_pass(proxy)
    event = proxy.events(3)[-1]
    assert (event["kind"], event["outcome"], event["bill"]) == ("keep_alive", "aborted", None)


def test_a_gateway_that_ignores_the_limit_on_output_is_paid_and_reported_once(proxy, provider, clients, tamper):
    tamper(lambda seen: rewrite(seen, reply=Reply(prose("essay", 1000))))
    for pause in range(2):
        for number in range(5):
            converse(clients, f"idle{pause}{number}", own_key(number))
        let_time_pass(proxy)
    assert len(renewals(provider)) == 1
    assert reported_usd(proxy) == pytest.approx(bill(provider))
    assert bill(provider) > 0.5


@pytest.mark.parametrize("takes_zero", [True, False])
def test_a_short_first_reply_lets_no_long_ones_through_side_by_side(proxy, provider, clients, tamper, takes_zero):
    def ignore_the_limit(seen):
        if seen.body["max_tokens"] == 0 and not takes_zero:
            refuse(seen, 400)
            seen.usage = None
            return
        rewrite(seen, reply=next(replies))

    replies = itertools.chain([Reply("Sure, I will run the tests now.")], itertools.repeat(Reply(prose("essay", 1000))))
    proxy.set(pxcache_keep_alive_day_usd="4")
    tamper(ignore_the_limit)
    for number in range(30):
        converse(clients, f"idle{number}", max_tokens=20_000)
    let_time_pass(proxy)
    assert [seen.status for seen in renewals(provider)] == ([200] if takes_zero else [400, 200, 200])
    assert reported_usd(proxy) == pytest.approx(bill(provider))
    proxy.wait_for_console("drew a longer reply than it allowed")


def test_a_gateway_that_ignores_the_limit_gets_no_renewal_whose_reply_could_pass_the_cap_for_a_pause(
    proxy, provider, clients, tamper
):
    def answer_in_full(seen):
        is_counting = "numbers from 1 to 50" in seen.blocks[-1].text
        rewrite(seen, reply=Reply(str(list(range(1, 51))) if is_counting else prose("essay", 3300)))

    tamper(answer_in_full)
    for words in ("first", "second"):
        converse(clients, words, max_tokens=64_000)
        let_time_pass(proxy)
    assert len(renewals(provider)) == 1
    assert reported_usd(proxy) == pytest.approx(bill(provider))
    assert bill(provider) < 0.1
    proxy.wait_for_console("a test of the limit on output at localhost drew a longer reply")


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_gateway_that_keeps_to_the_limit_is_tested_once_and_gets_all_renewals(
    proxy, provider, clients, request, tmp_path, kind
):
    proxy.set(pxcache_store=request.getfixturevalue("store") if kind == "postgres" else "")
    folder = proxy.state_dir
    for words in ("before", "after"):
        converse(clients, words, max_tokens=128_000)
        let_time_pass(proxy)
        proxy.set(pxcache_dir=tmp_path / "elsewhere")  # which drops all that is in memory, as a restart does
        proxy.set(pxcache_dir=folder)
    proxy.set(pxcache_store="")
    assert renewals(provider)[0].usage.total < 100
    assert renewed(provider)[1:] == ["before"] * 3 + ["after"] * 3


def test_a_renewal_that_reads_little_and_writes_the_rest_ends_the_pause(proxy, provider, clients, tamper):
    def read_little(seen):
        read = seen.usage.total * 6 // 100
        rewrite(seen, Usage(0, read, {300: seen.usage.total - read}))

    proxy.set(pxcache_keep_alive_pause_usd="10")
    tamper(read_little)
    converse(clients, "idle")
    let_time_pass(proxy)
    assert len(renewals(provider)) == 1


@pytest.mark.parametrize("tenant", ["", "alice"])
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_the_days_count_survives_a_purge_and_a_restart(proxy, provider, request, tmp_path, kind, tenant):
    store = request.getfixturevalue("store") if kind == "postgres" else ""
    proxy.set(pxcache_store=store, pxcache_tenant_header="X-Tenant" if tenant else "")
    proxy.set(pxcache_keep_alive_day_renewals=4)
    folder = proxy.state_dir
    which = ["--tenant", tenant] if tenant else []
    for words in ("before", "after"):
        with through(proxy, {"x-tenant": tenant}) as client:
            for talk in talks(words):
                post(client, render(talk, "anthropic", markers=True), WITH_KEY, to=provider.url)
        let_time_pass(proxy)
        proxy.do("store_events")
        pxcache(proxy, "purge", "--yes", *(["--store", store] if store else []), *which)
        proxy.do("notice_purges")
        proxy.set(pxcache_dir=tmp_path / "elsewhere")  # which drops all that is in memory, as a restart does
        proxy.set(pxcache_dir=folder)
    proxy.set(pxcache_store="")
    assert renewed(provider) == ["before"] * 3 + ["after"]


def test_a_gateway_that_refuses_no_output_is_asked_for_the_least_from_then_on(proxy, provider, clients, tamper):
    tamper(lambda seen: seen.body["max_tokens"] == 0 and refuse(seen, 400))
    for words in ("first", "second"):
        converse(clients, words)
        let_time_pass(proxy)
    assert [(seen.body["max_tokens"], seen.status) for seen in renewals(provider)] == [(0, 400)] + [(1, 200)] * 6


def test_a_gateway_that_refuses_every_renewal_gets_no_more(proxy, provider, clients, tamper):
    tamper(lambda seen: refuse(seen, 400))
    for words in ("first", "second"):
        converse(clients, words)
        let_time_pass(proxy)
    assert renewed(provider) == ["first", "first"]
    assert not reported_usd(proxy)


def test_a_number_is_only_the_most_renewals_in_a_pause(proxy, provider, clients):
    proxy.set(pxcache_keep_alive=2, pxcache_keep_alive_day_renewals=3)
    converse(clients, "login", {"authorization": "Bearer sk-ant-oat01-made-up"})
    converse(clients, "once", turns=slice(1))
    converse(clients, "dear", system=prose("long", 300))
    for words in ("first", "second"):
        converse(clients, words)
        let_time_pass(proxy)
    assert renewed(provider) == ["first", "first", "second"]


def quoted(talk):
    """The history as pi and opencode write it into a summary request."""
    lines = [f"[User]: {talk.turns[0].text}"]
    lines += [f"[Tool result]: {result.text[:2000]}" for turn in talk.turns[2::2] for result in turn.results]
    return "<conversation>\n{}\n</conversation>".format("\n\n".join(lines))


def summary_request(talk):
    summariser = Conversation("You are a context summarization agent, and get a conversation to shorten.", ())
    return summariser.user(f"{quoted(talk)}\n\nUse the format below.")


def summary_of_the_whole_history(talk):
    return replace(talk, system="Be brief.", tools=()).assistant("Done.").user("Write down what a successor needs.")


def unquoting_summary_request(talk):
    return Conversation("Summarize the conversation in the attached notes.", ()).user(prose("notes", 100))


def after_compaction(talk):
    return Conversation().user("What did we do so far?").assistant("We read a file.").user("Go on.")


@pytest.mark.parametrize(
    ("next_request", "session"),
    [
        (summary_request, {}),
        (summary_of_the_whole_history, {}),
        (unquoting_summary_request, {"x-session-id": "s1"}),
        (after_compaction, {}),
    ],
)
def test_neither_a_compacted_history_nor_its_summary_request_is_renewed(
    proxy, provider, clients, next_request, session
):
    converse(clients, "another task")
    converse(clients, "compacted", WITH_KEY | session)
    proxy.do("catch_up")
    clients.post(render(next_request(talks("compacted")[-1]), "anthropic", markers=True), headers=WITH_KEY | session)
    proxy.events(5)
    let_time_pass(proxy)
    assert renewed(provider) == ["another task"] * 3


def test_a_client_that_warms_its_own_cache_gets_no_renewals_on_top(proxy, provider, clients):
    converse(clients, "warmed")
    converse(clients, "warmed", turns=slice(1, 2), max_tokens=1)
    converse(clients, "idle")
    let_time_pass(proxy)
    assert renewed(provider) == ["warmed"] + ["idle"] * 3
