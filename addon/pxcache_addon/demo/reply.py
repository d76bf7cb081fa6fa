"""What the simulated model says, in no particular wire format."""

import json
from dataclasses import dataclass
from typing import Literal

from pxcache_addon.demo.prompt import Json, text_tokens


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Json | str  # a string for a tool that takes free text


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: tuple[Call, ...] = ()
    thinking: str | None = None
    stop: Literal["done", "length", "refusal"] = "done"

    @property
    def tokens(self) -> int:
        calls = "".join(call.name + json.dumps(call.arguments) for call in self.calls)
        return text_tokens((self.thinking or "") + self.text + calls)
