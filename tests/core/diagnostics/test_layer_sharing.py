"""A logged event leaves out the layers that it shares with an earlier one, and a reader gets them all back."""

from dataclasses import replace

import msgspec
import pytest
from msgspec import structs

from pxcache_core.diagnostics.event import Event, LayerBase
from pxcache_core.diagnostics.layer_sharing import EventShortener, whole_layers
from tests.core.diagnostics.talks import RULES, opened, with_result, worked
from tests.fakes.conversation import FORMATS
from tests.fakes.driver import Driver

TALK = worked(opened(), 4, tokens=100)


def logged(events, shortener=None):
    shortener = shortener or EventShortener()
    lines = [msgspec.json.encode(shortener.shorten(event)) for event in events]
    return {event.id: event for event in (msgspec.json.decode(line, type=Event) for line in lines)}


def played():
    return [sent.event for sent in Driver(markers=True).play(TALK)]


@pytest.mark.parametrize("wire_format", FORMATS)
def test_every_event_is_rebuilt_whole(wire_format):
    driver = Driver(wire_format)
    edited = with_result(TALK, 4, str.upper)
    events = [sent.event for sent in driver.play(TALK)]
    for talk in (TALK, edited, worked(edited), TALK.steps()[1], replace(TALK, system=f"{RULES}\nBe brief.")):
        events.append(driver.send(talk).event)
    log = logged(events)

    assert [whole_layers(event, log.get) for event in log.values()] == [
        msgspec.convert(msgspec.to_builtins(event), Event).layers for event in events
    ]
    assert all(event.base for event in list(log.values())[1:])


def test_a_turn_lists_only_what_it_adds():
    first, *later = logged(played()).values()

    assert first.base is None
    assert [[layer.kind for layer in event.layers] for event in later] == [["call", "result"]] * 4
    assert later[-1].base == LayerBase(later[-2].id, tools=4, system=1, messages=7)


def test_a_changed_system_prompt_does_not_repeat_the_messages():
    driver = Driver(profile="observe")
    events = [driver.send(TALK).event, driver.send(worked(replace(TALK, system=f"Be brief.\n{RULES}"))).event]

    assert [layer.kind for layer in logged(events)[events[1].id].layers] == ["system", "call", "result"]


def test_no_event_builds_on_another_tenant_or_on_a_lost_event():
    first, second, third, *_ = played()
    shortener = EventShortener()
    shortener.shorten(first)

    assert shortener.shorten(structs.replace(second, tenant="other")).base is None
    shortener.clear()
    assert shortener.shorten(third).base is None


@pytest.mark.parametrize(
    "damage", [None, {"tenant": "other"}, {"layers": []}, "loop"], ids=["gone", "tenant", "short", "loop"]
)
def test_a_broken_chain_gives_no_layers(damage):
    log = logged(played())
    first, *_, last = log.values()
    if damage is None:
        del log[first.id]
    elif damage == "loop":
        first.base = LayerBase(last.id)
    else:
        log[first.id] = structs.replace(first, **damage)

    assert whole_layers(last, log.get) is None
