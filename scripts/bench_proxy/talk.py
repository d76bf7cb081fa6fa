"""A coding agent's conversation in the Messages format, the same for the same seed."""

import base64
import random
from collections.abc import Sequence
from hashlib import sha256

import orjson

from pxcache_addon.demo import Call, workspace
from pxcache_addon.demo.prompt import Json

MODEL = "claude-fable-5"
TURNS = 50  # of a usual conversation, whose median request has about 130 KB and 130 blocks

_MARKER = {"cache_control": {"type": "ephemeral"}}
_RULES = workspace.handbook(240).split("\n")
_TOOL_NAMES = ("Read", "Edit", "Write", "Bash", "Grep", "Glob", *(f"tracker_{number}" for number in range(14)))
_TOOLS = [
    {
        "name": name,
        "description": "\n".join(_RULES[8 * number : 8 * number + 8]),
        "input_schema": {"type": "object", "properties": {"file_path": {"type": "string"}}},
    }
    for number, name in enumerate(_TOOL_NAMES)
]
_SYSTEM = [{"type": "text", "text": "You are a coding agent."}, {"type": "text", "text": "\n".join(_RULES[160:])}]

_Use = tuple[str, Json, str]  # a tool, its arguments and its result


class Talk:
    """One conversation. Old messages are kept encoded, so that the client takes little of the machine."""

    def __init__(self, seed: int, turns: int = 0) -> None:
        self.seed = seed
        self.blocks = len(_TOOLS) + len(_SYSTEM) + 1
        self._choose = random.Random(seed)
        self._history: list[bytes] = []
        self._newest: list[Json] = [{"type": "text", "text": f"Refunds are a cent short. Fix SHOP-{seed}."}]
        self._reads: list[_Use] = []
        for _ in range(turns):
            self.advance()

    def request(self) -> bytes:
        *earlier, last = self._newest
        messages = b",".join([*self._history, _message("user", [*earlier, last | _MARKER])])
        head = {"model": MODEL, "max_tokens": 8192, "stream": True, "tools": _TOOLS}
        system = [*_SYSTEM[:-1], _SYSTEM[-1] | _MARKER]
        return orjson.dumps(head | {"system": system, "messages": [orjson.Fragment(messages)]})

    def attach_pdf(self, size: int) -> None:
        """Add a document of `size` bytes to the present request. They are random, as compressed streams nearly are."""
        data = base64.b64encode(b"%PDF-1.7\n" + self._choose.randbytes(size)).decode()
        source = {"type": "base64", "media_type": "application/pdf", "data": data}
        self._newest.insert(0, {"type": "document", "source": source})

    def advance(self, uses: Sequence[_Use] = ()) -> list[Json]:
        """Return the model's answer to the present request, and run its tools."""
        uses = uses or [self._use() for _ in range(self._choose.choice((1, 1, 2, 3)))]
        calls = [Call(self._call_id(at), *use[:2]) for at, use in enumerate(uses)]
        answer: list[Json] = [{"type": "text", "text": self._choose.choice(_RULES)}]
        answer += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in calls]
        self._history += [_message("user", self._newest), _message("assistant", answer)]
        self._newest = [
            {"type": "tool_result", "tool_use_id": call.id, "content": result}
            for call, (_, _, result) in zip(calls, uses, strict=True)
        ]
        self.blocks += len(answer) + len(calls)
        return answer

    def read(self, functions: int) -> _Use:
        path = self._path()
        lines = enumerate(workspace.source(path, functions).split("\n"), 1)
        return "Read", {"file_path": path}, "\n".join(f"{number}\t{line}" for number, line in lines)

    def test(self, tests: int) -> _Use:
        log = workspace.run_of_tests(self._choose.getrandbits(64), tests, failing=self._choose.random() < 0.5)
        return "Bash", {"command": "pytest -v"}, log

    def _call_id(self, at: int) -> str:
        """Return an id that looks random, like a provider's: only such an id proves a request's parent."""
        return f"toolu_{sha256(f'{self.seed} {self.blocks + at}'.encode()).hexdigest()[:24]}"

    def _use(self) -> _Use:
        choose = self._choose
        [kind] = choose.choices(("read", "re-read", "long log", "short log", "edit"), (15, 7, 4, 40, 34))
        if kind == "re-read" and self._reads:
            return choose.choice(self._reads[-8:])
        if kind in ("read", "re-read"):
            self._reads.append(self.read(choose.randrange(3, 23)))
            return self._reads[-1]
        if kind == "edit":
            path = self._path()
            change = {"old_string": workspace.source(path, 1)[-120:], "new_string": choose.choice(_RULES)}
            return "Edit", {"file_path": path, **change}, f"{path} has been updated."
        return self.test(choose.randrange(120, 360) if kind == "long log" else choose.randrange(1, 10))

    def _path(self) -> str:
        return f"shop/module_{self._choose.getrandbits(32):x}.py"


def _message(role: str, content: list[Json]) -> bytes:
    return orjson.dumps({"role": role, "content": content})
