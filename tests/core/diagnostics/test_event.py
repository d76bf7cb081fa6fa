"""What an event holds, what it must not, and that the stored sample still opens."""

import json
import shutil
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import msgspec
import pytest
from msgspec import structs

from pxcache_addon.storage.event_log import read_events
from pxcache_core.costs import tokens
from pxcache_core.diagnostics.event import Event
from pxcache_core.diagnostics.layer_sharing import whole_layers
from pxcache_core.prompt.blocks import SIGNATURE
from tests.core.diagnostics.talks import RULES, answered, opened, prose, with_result, worked
from tests.fakes.conversation import FORMATS, TOOLS, Tool
from tests.fakes.driver import DAY, Driver
from tests.fakes.judge import Judge
from tests.fakes.script import Status
from tests.fakes.work import long_talk

ROOT = Path(__file__).parents[3]
SAMPLE = ROOT / "tests" / "samples" / "events-v1.jsonl"
TALK = worked(opened(), 2)


def hashed(text):
    return sha256(text.encode()).hexdigest()


@pytest.mark.parametrize("wire_format", FORMATS)
def test_an_event_reports_usage_layers_and_hashes(wire_format):
    first, _, sent = Driver(wire_format, "observe", markers=wire_format == "anthropic").play(TALK)
    event, usage = sent.event, sent.seen.usage

    assert (event.version, event.kind, event.format, event.profile) == (2, "turn", wire_format, "observe")
    assert (event.model, event.usage.input, event.usage.read) == (sent.seen.prompt.model, usage.total, usage.read)
    assert event.hit_rate == round(usage.read / usage.total, 4)
    assert [layer.stability for layer in event.layers] == ["static"] * 5 + ["history"] * 3 + ["dynamic"] * 2
    assert [layer.sha256 for layer in event.layers[4:6]] == [hashed(RULES), hashed("Fix the parser.")]
    assert all(layer.reason and layer.sent_chars == layer.chars for layer in event.layers)
    assert event.client == event.sent
    assert (event.sent.chars, event.sent.bytes) == (sum(layer.chars for layer in event.layers), len(sent.seen.raw))
    assert event.client.static_sha256 == first.event.client.static_sha256
    assert event.client.full_sha256 not in (first.event.client.full_sha256, event.client.static_sha256)
    assert (event.static_prefix_held, event.first_message_sha256) == (True, hashed("Fix the parser."))
    assert sum(event.chars_by_bucket.values()) == event.client.chars
    assert event.chars_per_token["prose"] == pytest.approx(4, rel=0.15)  # as the fake provider counts
    assert event.cache_expires > event.time


def test_prefix_hashes_do_not_depend_on_what_came_before():
    driver = Driver("chat", "observe")
    driver.play(TALK)
    edited = with_result(worked(TALK), 2, str.upper)

    assert driver.send(edited).event.client == Driver("chat", "observe").send(edited).event.client


def test_the_client_s_hashes_and_the_sent_ones_show_a_repair():
    driver = Driver("anthropic", "lossless", markers=True)
    before = driver.play(TALK)[-1].event
    event = driver.send(replace(worked(TALK), tools=TOOLS[::-1])).event

    assert event.client.static_sha256 != before.client.static_sha256 == event.sent.static_sha256
    assert (event.static_prefix_held, event.steps, event.layers[0].steps) == (False, ["repair"], ("repair",))


def test_project_instructions_and_the_typed_message_are_hashed_apart_from_their_wrapping():
    section = "Contents of /shop/CLAUDE.md (project instructions):\n\nUse tabs.\n"
    reminder = {"type": "text", "text": f"<system-reminder>\n{section}</system-reminder>"}
    event = Driver().send(opened(), edit=lambda body: body["messages"][0]["content"].insert(0, reminder)).event

    assert (event.instructions_sha256, event.first_message_sha256) == (hashed(section), hashed("Fix the parser."))


def test_each_block_has_its_step_or_its_reason():
    meta, long = f"<turn_meta>{prose('meta', 100)}</turn_meta>", prose("long", 6000)
    talk = opened(meta).tool("Bash", {"command": "make"}, long).tool("Bash", {"command": "true"}, "ok")
    event = Driver("chat", "lossless", budget=True).play(talk.assistant("Done.").user(meta))[-1].event
    cut, small, repeated = event.layers[7], event.layers[9], event.layers[11]

    assert (cut.steps, cut.chars, cut.sha256, cut.id) == (("budget",), len(long), hashed(long), hashed(long)[:12])
    assert 7000 <= cut.sent_chars + 200 < 9000
    assert (small.steps, small.reason) == ((), "small")
    assert (repeated.steps, event.steps) == (("turn_meta",), ["turn_meta"])
    assert event.sent.chars == sum(layer.sent_chars for layer in event.layers) < event.client.chars


def test_an_imaged_block_has_both_sides_of_the_gate_and_its_pages():
    talk = (
        opened().tool("Bash", {"command": "make"}, prose("long", 2500) + "\U000e01ef").tool("Bash", {}, prose(1, 600))
    )
    sent = Driver("anthropic", "balanced", markers=True, image_results=True, terse=True).play(talk)[-1]
    imaged, short = sent.event.layers[7], sent.event.layers[9]

    assert (imaged.gate.verdict, short.gate.verdict) == ("imaged", "below threshold")
    assert 0 < imaged.gate.image_cost < imaged.gate.text_cost
    assert 0 < imaged.gate.image_tokens < imaged.gate.text_tokens
    assert imaged.pages.terse_removed > 0
    for pages in (imaged.pages, sent.event.pages):
        assert (pages.count, pages.pixels) == (len(sent.pictures), sum(p.width * p.height for p in sent.pictures))
        assert pages.bytes == pytest.approx(sum(len(picture.data) for picture in sent.pictures), abs=2 * pages.count)


def after_a_pause(profile, **options):
    driver, talk = Driver("anthropic", "observe", markers=True), worked(opened(), 12, tokens=300)
    driver.send(talk)
    driver.clock.advance(DAY)
    driver.configure(profile, **options)
    return driver.send(worked(talk)), driver.send(worked(talk, 2))


def test_an_epoch_says_what_it_masked_and_the_conversation_keeps_the_totals(monkeypatch):
    monkeypatch.setattr(tokens, "estimate", tokens.count)  # so that the sums can be held to the provider's
    began, later = after_a_pause("lossless", mask=True, mask_window=6, expected_turns=1)
    epoch = began.event.epoch

    assert (epoch.trigger, epoch.chunks, epoch.no_collapse) == ("cold", (), "switched off")
    assert epoch.removed.results_masked == sum(text.startswith(SIGNATURE) for text in began.results) > 0
    own = began.exchange.request
    really_saved = Judge().ask(own.path, own.body).usage.total - began.seen.usage.total
    assert began.event.bill.saved_tokens == pytest.approx(really_saved, rel=0.03)
    assert epoch.removed.tokens_saved == pytest.approx(really_saved, rel=0.15)  # estimated before the reply came
    assert (later.event.epoch, later.event.removed_in_conversation) == (None, epoch.removed)
    assert later.event.no_epoch


def test_a_collapse_gives_its_turns_characters_pages_and_chunks():
    began, _ = after_a_pause("lossless", collapse=True, mask_window=3, expected_turns=1)
    epoch = began.event.epoch

    assert epoch.removed.turns_collapsed == 13 - len(began.results) > 0
    assert epoch.removed.pages_collapsed == len(began.pictures)
    assert epoch.removed.chars_collapsed > 1000 * epoch.removed.turns_collapsed
    assert [len(chunk) for chunk in epoch.chunks] == [64] * len(epoch.chunks) != []


def test_unknown_and_changing_tags_are_flagged():
    def system(todo):
        return f"<env>\nPlatform: linux\n</env>\n<todo_list>\n{todo}\n</todo_list>\n<style>\nShort.\n</style>\n{RULES}"

    driver = Driver("chat", "observe")
    driver.play(replace(TALK, system=system("one")))
    event = driver.send(replace(worked(TALK), system=system("two"))).event

    assert (event.unknown_tags, event.changed_tags) == (["todo_list", "style"], ["todo_list"])


def test_a_marker_copied_into_a_call_is_warned_of_once():
    talk = opened().tool("Edit", {"new_string": f"{SIGNATURE}: 3 lines left out]"}, "Edited.")
    _, copied, later = Driver().play(worked(talk))

    assert copied.event.warnings == ["the model copied a pxcache marker into a call of Edit: check what it wrote"]
    assert later.event.warnings == []


@pytest.mark.parametrize("wire_format", FORMATS)
def test_an_event_holds_no_prompt_text(wire_format):
    secret = "Hunter2"
    spaced, endless = f"ask {secret} first", secret * 30

    def talk(version):
        tags = "".join(f"<{name}>\n{secret} {version}\n</{name}>\n" for name in (secret, f"key-{secret}", "env"))
        tools = (Tool(spaced, f"{secret} {version}"), Tool(f"{endless}{version}", secret, (secret,)))
        system = f"{tags}Working directory: /{secret}\nContents of {secret}/CLAUDE.md\n{RULES}"
        begun = replace(opened(f"{secret}?", system), tools=tools)
        return begun.tool(spaced, {secret: f"{SIGNATURE} {secret}"}, f"{secret}\n" * 3000, text=secret)

    def odd_fields(body):
        body |= {"prompt_cache_key": secret, "metadata": {"user_id": secret}}
        if wire_format == "chat":
            body["messages"].insert(1, {"role": spaced, "content": secret})

    driver = Driver(wire_format, "max", markers=wire_format == "anthropic")
    sent = [*driver.play(talk(1)), driver.send(worked(talk(2)))]
    sent.append(driver.send(worked(talk(2), 2), Status(400, f"Bad text near {secret}")))
    sent.append(driver.send(talk(2), Status(429, {"error": {"type": spaced, "code": endless, "status": spaced}})))
    events = [one.event for one in sent] + [answered(driver, talk(3), None, edit=odd_fields)]

    assert events[2].miss.detail.startswith("#")
    assert events[2].changed_tags and events[1].warnings and events[4].error
    assert secret.lower() not in msgspec.json.encode(events).decode().lower()


def test_a_flood_of_tags_is_cut_short():
    names = [a + b for a in "abcdefgh" for b in "abcdefgh"]
    event = Driver().send(opened(system="".join(f"<{name}>\n</{name}>\n" for name in names))).event

    assert event.unknown_tags == names[:16]


def holds(now, stored):
    """Whether all that was stored is still there; fields may have been added since."""
    if isinstance(stored, dict):
        return all(key in now and holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds, now, stored))
    return now == stored


def test_a_log_of_the_first_release_still_opens_with_nothing_lost(tmp_path):
    """Never edit the sample: it stands for the logs that users have."""
    shutil.copy(SAMPLE, tmp_path / "events.jsonl")
    stored = [json.loads(line) for line in SAMPLE.read_bytes().splitlines()]

    assert [event.id for event in read_events(tmp_path)] == [line["id"] for line in stored]
    for line in stored:
        event = msgspec.convert(line, Event)
        assert holds(json.loads(msgspec.json.encode(event)), line)
        assert whole_layers(event, {}.get) == event.layers
    assert {line["kind"] for line in stored} == {"turn", "side", "count", "warmup", "keep_alive", "skipped"}


@pytest.mark.parametrize("wire_format", FORMATS)
def test_events_are_the_same_whether_or_not_the_last_turn_s_work_is_in_memory(wire_format):
    talk = long_talk(20)
    talks = [*talk.steps(), talk, with_result(talk, 30, str.upper), talk.steps()[9], replace(talk, system=RULES)]

    def events(forgets):
        driver = Driver(wire_format, "max", markers=wire_format == "anthropic", expected_turns=40)
        for step in talks:
            exchange = driver.prepare(step)
            if forgets:
                exchange.memo.kept.clear()
            yield structs.replace(driver.deliver(exchange).event, id="", conversation="", compared_with="")

    remembered = list(events(forgets=False))
    assert any(event.epoch for event in remembered)
    assert remembered == list(events(forgets=True))


IMAGE = {"type": "image", "source": {"type": "url", "url": "https://a.test/a.png"}}
DOCUMENT = {"type": "document", "source": {"type": "url", "url": "https://a.test/a.pdf"}}


@pytest.mark.parametrize(("blocks", "learns"), [([], True), ([IMAGE], False), ([DOCUMENT], False)])
def test_a_request_whose_size_is_a_guess_teaches_nothing_about_the_model_s_tokens(blocks, learns):
    def chars_per_token(reported):
        driver = Driver(profile="observe", edit=lambda body: body["messages"][0]["content"].extend(blocks))
        return answered(driver, opened(), {"input_tokens": reported}).chars_per_token

    assert (chars_per_token(6000) != chars_per_token(9000)) is learns
