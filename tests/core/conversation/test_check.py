import pytest

from pxcache_core.catalog.models import ModelTable
from pxcache_core.conversation import check
from pxcache_core.formats import ANTHROPIC
from tests.fakes.work import png

TABLE = ModelTable('[models."claude-fable-5".vision]\nmax_images = 30\nmax_bytes = 20000')
CALL = {"type": "tool_use", "id": "a", "name": "Bash", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "ok"}
TEXT = {"type": "text", "text": "Hello"}


def image(width=40, padding=0):
    return {"type": "image", "source": {"media_type": "image/png", "data": png(width) + "A" * padding}}


def marked(part, ttl="5m"):
    return part | {"cache_control": {"type": "ephemeral", "ttl": ttl}}


def problems(said, answered, model="claude-fable-5", **fields):
    messages = [{"role": "assistant", "content": said}, {"role": "user", "content": answered}]
    return check.problems(ANTHROPIC.read({"messages": messages, **fields}), TABLE.find("api.anthropic.com", model))


def test_a_sound_request_has_none():
    assert not problems([marked(CALL, "1h")], [RESULT, *[marked(TEXT)] * 3, image(2100), *[image()] * 19])


@pytest.mark.parametrize(
    ("said", "answered", "problem"),
    [
        ([TEXT], [RESULT], "a result has no call"),
        ([CALL, CALL | {"id": "b"}], [RESULT], "a call has no result"),
        ([CALL], [TEXT, RESULT], "other content stands between a call and its result"),
        ([TEXT], [TEXT | {"text": " \n"}], "a text block is empty"),
        ([CALL], [RESULT | {"is_error": True, "content": [image()]}], "an error result holds an image"),
        ([TEXT], [marked(TEXT)] * 5, "too many cache markers"),
        ([marked(TEXT)], [marked(TEXT, "1h")], "a cache marker outlives an earlier one"),
        ([TEXT], [image()] * 31, "31 images are too many"),
        ([TEXT], [image(padding=20_000)], f"{20_000 + len(png())} bytes of images are too many"),
        ([TEXT], [image(2100), *[image()] * 20], "an image is too large for a request with 21"),
    ],
)
def test_each_fault_is_named(said, answered, problem):
    assert problems(said, answered) == {problem}


def test_a_request_wide_marker_takes_a_slot():
    assert problems([TEXT], [marked(TEXT)] * 4, **marked({})) == {"too many cache markers"}


def test_a_deferred_tool_takes_no_marker():
    tools = [marked({"name": "Late", "defer_loading": True})]
    assert problems([TEXT], [TEXT], tools=tools) == {"a cache marker is on a block that cannot take one"}


def test_a_model_without_vision_takes_no_image():
    assert problems([TEXT], [image()], model="glm-5.2") == {"1 images for a model without vision"}
