"""A client that sends each reply back just as it came, for replies that a `Conversation` cannot describe.

client = EchoingClient(driver)
sent = client.send([text("Go.")], Verbatim(parts=(call,)), delta=True)
"""

from pxcache_core.conversation.request import Request
from tests.fakes.conversation import compact, render
from tests.fakes.script import DEFAULT_REPLY
from tests.fakes.work import WORDY


def text(words):
    return {"type": "text", "text": words}


def tool_use(ident, name="Bash", **arguments):
    return {"type": "tool_use", "id": ident, "name": name, "input": arguments}


def tool_result(ident, output, **fields):
    return {"type": "tool_result", "tool_use_id": ident, "content": output, **fields}


class EchoingClient:
    """Speaks the driver's format, which is Messages or Responses. Its system prompt has a clock if it `ticks`.

    With `stores`, it has the provider hold the conversation. With `marks`, it asks Claude for automatic caching.
    `respell` gives each part of a reply as it is sent back.
    """

    def __init__(self, driver, *, ticks=False, stores=False, marks=False, stream=False, respell=lambda part: part):
        self.driver = driver
        self.ticks = ticks
        self.stores = stores
        self.marks = marks
        self.stream = stream
        self.respell = respell
        self.history = []
        self.minute = 0
        self.last_id = None
        self.is_messages = driver.wire_format == "anthropic"

    def send(self, parts, action=DEFAULT_REPLY, *, delta=False):
        """Add the user's blocks or items, if there are any, and then the reply."""
        self.minute += self.ticks
        new = [{"role": "user", "content": parts}] if parts and self.is_messages else parts
        self.history += new
        self.driver.clock.advance(5)
        own = render(WORDY, self.driver.wire_format, model=self.driver.model, stream=self.stream)
        body = self._body(own.body, new if delta else self.history, delta)
        request = Request(own.host, own.path, compact(body), self.driver.clock())
        sent = self.driver.deliver(self.driver.engine.prepare(request, self.driver.settings), action)
        self._add_reply(sent.seen.response)
        return sent

    def _body(self, body, messages, delta):
        system = f"{WORDY.system}\nCurrent time: 10:{self.minute:02}"
        if not self.is_messages:
            continued = {"previous_response_id": self.last_id} if delta else {}
            return body | {"instructions": system, "input": messages} | continued
        body |= {"system": system, "messages": messages}
        if self.marks:
            body["cache_control"] = {"type": "ephemeral"}
        if delta:
            del body["system"], body["tools"]
            return body | {"thread": {"type": "continue", "previous_message_id": self.last_id}}
        return body | {"thread": {"type": "create"}} if self.stores else body

    def _add_reply(self, response):
        self.last_id = response["id"]
        parts = list(map(self.respell, response["content" if self.is_messages else "output"]))
        if not self.is_messages:
            self.history += parts
        elif self.history[-1]["role"] == "assistant":  # the model has gone on with a paused turn
            self.history[-1] = {"role": "assistant", "content": self.history[-1]["content"] + parts}
        elif parts:
            self.history.append({"role": "assistant", "content": parts})
