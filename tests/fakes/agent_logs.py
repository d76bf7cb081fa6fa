"""Agents' logs for tests: the samples that the real agents wrote, and small ones in the same shapes.

save(path, claude_code([Billed(0, written=9000), Billed(600, written=9100)]))
save(path, transcript(Driver("anthropic", "observe").play(talk)))
"""

import gzip
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

SAMPLES = Path(__file__).parents[1] / "samples" / "logs"
START = 1_790_078_400  # noon in UTC, so that the hour around it is one day in nearly every zone
SECRET = "my private words"


@dataclass(frozen=True)
class Billed:
    """One request, `at` so many seconds after the start."""

    at: float
    read: int = 0
    written: int = 0
    fresh: int = 0
    output: int = 100
    model: str = "claude-sonnet-4-6"
    lifetime: str = "5m"
    more: dict = field(default_factory=dict)  # fields of the reply's entry
    says: dict = field(default_factory=dict)  # fields of the provider's reply
    before: tuple = ()  # Claude Code's entries between the reply before and this one's question
    in_loop: bool = False  # the request brings a tool's result, and no prompt


def install(agent, home):
    """Put an agent's sample logs where it keeps them."""
    for sample in (SAMPLES / agent).rglob("*.gz"):
        copy = home / f".{sample.relative_to(SAMPLES / agent).with_suffix('')}"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(gzip.decompress(sample.read_bytes()))


def save(path, entries):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def claude_code(requests, session="one", cwd="/home/user/shop"):
    pairs = []
    for number, one in enumerate(requests):
        usage = {
            "input_tokens": one.fresh,
            "cache_read_input_tokens": one.read,
            "cache_creation_input_tokens": one.written,
            "cache_creation": {f"ephemeral_{one.lifetime}_input_tokens": one.written},
            "output_tokens": one.output,
        }
        reply = {"id": f"msg_{session}_{number:024}", "model": one.model, "content": _text("Done"), "usage": usage}
        question = f"{SECRET} {number}"
        if one.in_loop:
            question = [{"tool_use_id": "call", "type": "tool_result", "content": question}]
        pairs.append((one.at, {"content": question}, reply | one.says, one.more, one.before))
    return _chained(pairs, session, cwd)


def transcript(sent):
    """What Claude Code logs of a Driver's requests: no head, no thinking text, and the provider's own replies."""
    pairs = []
    for one in sent:
        reply, request = one.seen.response, one.exchange.request
        content = [block | {"thinking": ""} if "thinking" in block else block for block in reply["content"]]
        pairs.append((request.at, json.loads(request.body)["messages"][-1], reply | {"content": content}, {}, ()))
    return _chained(pairs, "one", "/home/user/shop")


def codex(requests, session="one", limits=None):
    entries, total = [_rollout(0, "session_meta", id=session, cwd="/home/user/shop")], {}
    for one in requests:
        last = {"input_tokens": one.fresh + one.read, "cached_input_tokens": one.read, "output_tokens": one.output}
        total = {name: total.get(name, 0) + count for name, count in last.items()}
        info = {"last_token_usage": last, "total_token_usage": total}
        if one.in_loop:
            entries.append(
                _rollout(one.at, "response_item", type="function_call_output", call_id="call", output=SECRET)
            )
        else:
            entries.append(_rollout(one.at, "turn_context", model=one.model, **one.more))
            entries.append(
                _rollout(one.at, "response_item", type="message", role="user", content=_text(SECRET, "input_text"))
            )
        entries += [
            _rollout(one.at, "response_item", type="message", role="assistant", content=_text("Done", "output_text")),
            _rollout(one.at, "event_msg", type="token_count", info=info, rate_limits=limits),
        ]
    return entries


def pi(requests):
    entries = [{"type": "session", "id": "one", "cwd": "/home/user/shop"}]
    for one in requests:
        usage = {"input": one.fresh, "cacheRead": one.read, "cacheWrite": one.written, "output": one.output}
        reply = {"role": "assistant", "model": one.model, "content": _text("Done"), "usage": usage}
        for message in {"role": "toolResult" if one.in_loop else "user", "content": SECRET}, reply:
            place = {"id": str(len(entries)), "parentId": str(len(entries) - 1), "timestamp": _time(one.at)}
            entries.append({"type": "message", "message": message} | place)
    return entries


def opencode_folders(root, requests):
    """Write a conversation as opencode did before it had a database."""
    for number, one in enumerate(requests):
        tokens = {"input": one.fresh, "output": one.output, "cache": {"read": one.read, "write": one.written}}
        shared = {"sessionID": "ses_1", "time": {"created": 1000 * (START + one.at)}}
        reply = {"role": "assistant", "modelID": one.model, "tokens": tokens, "path": {"cwd": "/home/user/shop"}}
        prompts = [] if one.in_loop else [(f"msg_{number}a", {"role": "user"})]
        for name, message in *prompts, (f"msg_{number}b", reply | one.more):
            save(root / "storage" / "message" / "ses_1" / f"{name}.json", [message | shared])
            save(root / "storage" / "part" / name / "prt_1.json", _text(f"{SECRET} {name}"))
    return root


def _chained(pairs, session, cwd):
    entries = []
    parent = None
    for at, question, reply, more, before in pairs:
        for entry in *before, {"type": "user", "message": question}, {"type": "assistant", "message": reply} | more:
            place = {}
            if entry["type"] in ("user", "assistant", "system", "attachment"):
                place = {"uuid": f"{session}{len(entries)}", "parentUuid": parent}
                parent = place["uuid"]
            entries.append(place | {"sessionId": session, "cwd": cwd, "timestamp": _time(at)} | entry)
    return entries


def _rollout(at, kind, **payload):
    return {"timestamp": _time(at), "type": kind, "payload": payload}


def _text(words, kind="text"):
    return [{"type": kind, "text": words}]


def _time(at):
    return datetime.fromtimestamp(START + at, UTC).isoformat()
