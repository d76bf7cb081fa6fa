import re

import pytest

from pxcache_addon.reporting.inspection import inspection
from tests.fakes.conversation import Conversation
from tests.fakes.driver import Driver


def marked_tools(later):
    """The tools that have the pointer, when the tools a, b, c and d are followed by `later`, a list of definitions."""
    driver = Driver(profile="observe", markers=True)
    talk = Conversation().user("Go on.")
    driver.send(talk, edit=lambda body: body.update(tools=[tool(name) for name in "abcd"]))
    event = driver.send(talk.assistant("Done.").user("More."), edit=lambda body: body.update(tools=later)).event
    assert event.divergence.name == "c"
    return re.findall(r"> +tools\[\d] +tool-(\w)", inspection(event, every_layer=True))


def tool(name, description="Does a thing."):
    return {"name": name, "description": description, "input_schema": {"type": "object"}}


@pytest.mark.parametrize(("middle", "marked"), [([], []), ([tool("c", "Does another.")], ["c"])])
def test_the_pointer_is_on_a_changed_tool_and_never_on_the_successor_of_a_removed_one(middle, marked):
    assert marked_tools([tool("a"), tool("b"), *middle, tool("d")]) == marked
