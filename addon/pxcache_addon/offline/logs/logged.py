"""One request as an agent's log tells of it, in the same terms for every agent, and the base of the agents' readers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any, ClassVar, NamedTuple

import msgspec
from msgspec import Raw, Struct, structs

from pxcache_addon.providers.endpoints import usual_host
from pxcache_core.diagnostics.miss_facts import Occurred
from pxcache_core.formats import ANTHROPIC
from pxcache_core.formats.wire import Wire
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import Usage

_SHORTEST_UNIQUE_ID = 20  # providers' ids are longer; some gateways and local servers only count their replies
_MOST_OCCURRED = 50
_PROVIDER_HOSTS = {
    "openai-codex": "chatgpt.com",
    "github-copilot": "api.githubcopilot.com",
    "google-gemini-cli": "cloudcode-pa.googleapis.com",
    "google-antigravity": "cloudcode-pa.googleapis.com",
    "google-vertex": "aiplatform.googleapis.com",
    "amazon-bedrock": "bedrock-runtime.us-east-1.amazonaws.com",
    "openrouter": "openrouter.ai",
    "opencode": "opencode.ai",
}
# Since 1 December 2026, Google's own API answers for this model with another, at that one's price. Vertex AI does not.
_REROUTED_MODEL = "gemini-2.5-pro"
_REROUTED_SINCE = 1_796_083_200
# The JSON escape of a high surrogate without a low one after it, or of a low one without a high one before it.
_LONE_SURROGATE = re.compile(r"\\u(?i:d[89ab]\w\w(?!\\ud[c-f])|d[c-f]\w\w(?<!\\ud[89ab]\w\w\\u\w{4}))")


class Turn(Struct, eq=False):
    """A user's entry, or a whole reply with the results of its calls. It grows as later entries are read."""

    parent: "Turn | None"
    role: str
    blocks: list[Json]  # content blocks of the Messages format, or input items of Responses
    results: list[Json] = []

    def history(self) -> list["Turn"]:
        """Return the turns before this one, oldest first."""
        turns = []
        turn = self.parent
        while turn:
            turns.append(turn)
            turn = turn.parent
        return turns[::-1]

    def since(self, first: "Turn | None") -> list["Turn"]:
        """Return the turns from `first` to this one, oldest first, or none if `first` is not among its ancestors."""
        turns = [*self.history(), self]
        if first is None or first not in turns:
            return []
        return turns[turns.index(first) :]


class Head(NamedTuple):
    """The tools and the system prompt in the Messages format, for the few logs that hold them."""

    tools: list[Json]
    system: list[Json]


class Sent(Struct, eq=False, gc=False):
    """All that a log says of a request which bears on the provider's cache."""

    at: float | None
    model: str
    usage: Usage = Usage()
    lifetime: str = ""  # of the entry that it left, or empty for the model's usual one
    effort: str = ""
    version: str = ""  # of the agent
    head: Head | None = None
    thinking: Any = None  # the mode and budget, in any form that can be compared
    minor_settings: Json | None = None  # by name, those whose change voids the cache only in some cases
    # What the provider says that it took out. It does so again in each later request.
    thinking_dropped: int = 0
    results_cleared: int = 0
    # The sizes of two requests in its conversation, in tokens.
    opening: int = 0  # the smallest so far, which holds little but the tools and the system prompt
    prompted: int = 0  # the one that brought the user's newest prompt

    def changed_settings(self, earlier: "Sent") -> list[str]:
        """Return the settings that differ from an earlier request's. An agent's update may only begin to log one."""
        logs_alike = self.version == earlier.version or (self.effort and earlier.effort)
        changes = {
            "effort": logs_alike and self.effort != earlier.effort,
            "thinking": self.thinking and earlier.thinking and self.thinking != earlier.thinking,
            "speed or service tier": self.usage.tiers != earlier.usage.tiers,
        }
        return [name for name, has_changed in changes.items() if has_changed]


class Logged(Struct, eq=False, gc=False, kw_only=True):
    """One request with its reply, and its place in a conversation."""

    id: str  # the same in every copy of the reply, in any file
    sent: Sent
    earlier: Sent | None  # the request that this one continues
    reply: Turn  # whose parent is the request's newest turn
    conversation: str
    project: str
    line: int  # of the reply in its file, or its number in a database's conversation
    provider: str = ""
    wire: Wire = ANTHROPIC
    compacted: bool = False  # since `earlier`
    subagent: bool = False
    subscription: bool = False
    websocket: bool = False
    betas: str = ""  # as in the header `anthropic-beta`
    # The rest helps to explain a miss. None stands for what the log does not show.
    diagnosis: str = ""  # the type of Anthropic's `cache_miss_reason`
    occurred: tuple[Occurred, ...] = ()  # since `earlier`, perhaps with repeats
    new_prompt: bool = False  # the user has written since `earlier`
    only_appended: bool | None = None  # all messages of `earlier` are there, unchanged
    maybe_renewed: float | None = None  # when a request that has no logged reply last used the conversation's cache

    @property
    def host(self) -> str:
        provider = self.provider
        if self.sent.model == _REROUTED_MODEL and provider in ("", "google") and (self.sent.at or 0) < _REROUTED_SINCE:
            provider = "google-vertex"
        return _host_of(provider, self.sent.model)

    @property
    def is_on_bedrock(self) -> bool:
        """Whether Amazon Bedrock served the request, which the agent then most likely signed with AWS keys."""
        return self.provider == "amazon-bedrock" or self.id.startswith("msg_bdrk_") or "anthropic." in self.sent.model

    @property
    def threaded(self) -> bool:
        """Whether the request used Anthropic's message threads."""
        return "message-threads-" in self.betas

    @property
    def key(self) -> int:
        """A number that only copies of this reply share, and that takes less memory than its id."""
        return int.from_bytes(blake2b(self.id.encode(errors="replace"), digest_size=7).digest())

    @property
    def is_billed(self) -> bool:
        return bool(self.sent.usage.input or self.sent.usage.output)

    def set_usage(self, usage: Usage) -> None:
        """Fill in the request's usage, and the lifetime that it shows. A request that wrote nothing keeps the last."""
        if usage.fresh is None:  # Input that is not said to be cached is billed in full.
            usage = structs.replace(usage, fresh=usage.input)
        self.sent.usage = usage
        if usage.written_by_lifetime:
            # Longer lifetimes come first in a prompt, so the shortest is that of its end.
            self.sent.lifetime = _shortest(*usage.written_by_lifetime)
        elif self.earlier and self.earlier.model == self.sent.model:
            self.sent.lifetime = self.earlier.lifetime


class Position(Struct, frozen=True, gc=False):
    """A place in a conversation: its history so far, and its last request."""

    turn: Turn | None = None
    sent: Sent | None = None
    asked: float | None = None  # when the newest turn was written, unless it is a reply
    compacted: bool = False
    # Since the last request.
    new_prompt: bool = False
    occurred: tuple[Occurred, ...] = ()

    def after(self, occurred: Sequence[Occurred]) -> "Position":
        """Return the position at which these things have occurred too. Only the first few are kept."""
        if not occurred:
            return self
        return structs.replace(self, occurred=tuple(dict.fromkeys([*self.occurred, *occurred]))[:_MOST_OCCURRED])


class Ties(Struct):
    """How a log relates to others."""

    forked_at: float = 0.0  # when it began as a copy of another, or 0 if it did not
    subagents: set[str] = set()  # the ids of those whose replies it holds
    reported_subagents: set[str] = set()  # the ids of those whose usage it only repeats


class Reader(ABC):
    """Takes a log's entries in order, and gives the requests that they complete.

    Without `keeps_text` the entries' content is never decoded, which is much faster, and requests have no history.
    An entry of the wrong shape raises `msgspec.ValidationError`.
    """

    agent: ClassVar[str]
    decoder: ClassVar[msgspec.json.Decoder[Any]]  # turns a line into an entry

    def __init__(self, *, keeps_text: bool) -> None:
        self.keeps_text = keeps_text
        self.ties = Ties()

    @abstractmethod
    def read(self, entry: Any, line: int) -> Iterable[Logged]:
        """Take the next entry, and return the requests that are complete with it."""

    @abstractmethod
    def accounts_for(self, entry: Any) -> bool:
        """Return whether any token counts in this entry are read, or are known to repeat some that are.

        Any other entry is searched for token counts, and the user is told if it has some.
        """

    def unaccounted(self) -> str | None:
        """After the last entry, return a remark on usage that the log shows but no entry holds, if there is any."""
        return None

    def close(self) -> Iterable[Logged]:
        """Return the requests that were still waiting for further entries."""
        return ()

    def turn_after(self, parent: Turn | None, role: str, blocks: list[Json]) -> Turn:
        return Turn(parent if self.keeps_text else None, role, blocks)

    def text_of(self, field: Raw) -> Any:
        """Return the value of a field that holds prompt text, or None if it is missing or text is not kept."""
        if self.keeps_text and field:
            return msgspec.json.decode(field)
        return None


def decode_entry(decoder: msgspec.json.Decoder[Any], line: str) -> Any:
    """Decode a line of a log. Agents may cut a character in half, which msgspec refuses, so a half becomes "?"."""
    try:
        return decoder.decode(line)
    except msgspec.DecodeError:  # Halves are rare, and a search for them would take as long as the decoding.
        return decoder.decode(_LONE_SURROGATE.sub(r"\\u003f", line))


def unique_id(reply_id: str, detail: Any) -> str:
    """Return an id that copies of a reply share and other replies do not. A short one needs a detail of the reply."""
    if len(reply_id) >= _SHORTEST_UNIQUE_ID:
        return reply_id
    return f"{reply_id} {detail}"


@lru_cache(maxsize=16)
def _shortest(*lifetimes: str) -> str:
    return min(lifetimes, key=lambda name: name.endswith("h"))


@lru_cache(maxsize=256)
def _host_of(provider: str, model: str) -> str:
    return _PROVIDER_HOSTS.get(provider) or usual_host(model)
