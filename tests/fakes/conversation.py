"""An agent conversation described once, and written as a request in each wire format.

talk = Conversation().user("Fix it").tool("Read", {"file_path": "a.py"}, "1\\tx = 1").assistant("Done").user("Why?")
request = render(talk, "anthropic", markers=True)  # .host, .path, .body, .raw
growing = [render(step, "gemini") for step in talk.steps()]  # each request that the agent sent on the way
"""

import json
from dataclasses import dataclass, replace
from hashlib import sha256

from pxcache_addon.demo import Call


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    arguments: tuple[str, ...] = ()

    @property
    def schema(self):
        return {"type": "object", "properties": {name: {"type": "string"} for name in self.arguments}}


@dataclass(frozen=True)
class Result:
    call: Call
    text: str
    is_error: bool = False


@dataclass(frozen=True)
class User:
    text: str


@dataclass(frozen=True)
class Assistant:
    text: str = ""
    calls: tuple[Call, ...] = ()
    thinking: str | None = None
    signature: str = "c2lnbmF0dXJl"  # a model that binds thinking accepts only the one that it gave


@dataclass(frozen=True)
class Results:
    """The answers to one assistant turn's calls, in the order in which they are sent."""

    results: tuple[Result, ...]


TOOLS = (
    Tool("Read", "Read a file.", ("file_path",)),
    Tool("Edit", "Replace text in a file.", ("file_path", "old_string", "new_string")),
    Tool("Bash", "Run a shell command.", ("command",)),
    Tool("Grep", "Search files for a pattern.", ("pattern", "path")),
)


@dataclass(frozen=True)
class Conversation:
    """Immutable: each method returns a longer conversation, so a fork is two calls on the same value."""

    system: str = "You are a careful coding agent."
    tools: tuple[Tool, ...] = TOOLS
    turns: tuple[User | Assistant | Results, ...] = ()

    def then(self, *turns):
        return replace(self, turns=self.turns + turns)

    def user(self, text):
        return self.then(User(text))

    def assistant(self, text, *, thinking=None):
        return self.then(Assistant(text, thinking=thinking))

    def tool(self, name, arguments, output, *, is_error=False, text="", thinking=None):
        """One call and its result."""
        return self.parallel((name, arguments, output, is_error), text=text, thinking=thinking)

    def parallel(self, *uses, text="", thinking=None):
        """Calls made together, each given as (name, arguments, output) or (name, arguments, output, is_error)."""
        # The same call after the same words must still get a new id.
        seed = self.turns[-1:] * max(self.turns.count(self.turns[-1]) if self.turns else 0, 1)
        results = tuple(
            Result(Call(random_id(seed, index, name, arguments), name, arguments), *outcome)
            for index, (name, arguments, *outcome) in enumerate(uses)
        )
        return self.then(Assistant(text, tuple(result.call for result in results), thinking), Results(results))

    def steps(self):
        """The conversation as it stood each time that the model was asked."""
        return [
            replace(self, turns=self.turns[: index + 1])
            for index, turn in enumerate(self.turns)
            if not isinstance(turn, Assistant)
        ]


@dataclass(frozen=True)
class Request:
    host: str
    path: str
    body: dict

    @property
    def raw(self):
        return compact(self.body)


def random_id(*seed):
    """An id like those that providers draw at random, but the same for the same seed."""
    return f"call_{sha256(ascii(seed).encode()).hexdigest()[:24]}"


def compact(body: object) -> bytes:
    """Compact UTF-8 JSON, as agents send it."""
    text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def anthropic(conversation, *, model="claude-fable-5", stream=False, markers=False):
    """Markers go where agents put them: on the system prompt and on the last block."""
    system = [_text("text", conversation.system)] if conversation.system else []
    messages = [_anthropic_message(turn) for turn in conversation.turns]
    if markers:
        for blocks in (system, messages[-1]["content"] if messages else []):
            if blocks:
                blocks[-1]["cache_control"] = {"type": "ephemeral"}
    tools = [_declaration(tool, "input_schema") for tool in conversation.tools]
    body = {"model": model, "max_tokens": 1024, **_present(system=system, tools=tools), "messages": messages}
    return Request("api.anthropic.com", "/v1/messages", body | _present(stream=stream))


def _anthropic_message(turn):
    match turn:
        case User(text):
            return {"role": "user", "content": [_text("text", text)]}
        case Assistant(text, calls, thinking, signature):
            content = [] if thinking is None else [{"type": "thinking", "thinking": thinking, "signature": signature}]
            content += [_text("text", text)] if text else []
            content += [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in calls]
            return {"role": "assistant", "content": content}
        case Results(results):
            content = [
                {"type": "tool_result", "tool_use_id": r.call.id, "content": r.text, **_present(is_error=r.is_error)}
                for r in results
            ]
            return {"role": "user", "content": content}


def chat(conversation, *, model="gpt-5.6-sol", stream=False, markers=False):
    """The format has no error flag; thinking travels as DeepSeek's `reasoning_content`."""
    messages = [{"role": "system", "content": conversation.system}] if conversation.system else []
    messages += [message for turn in conversation.turns for message in _chat_messages(turn)]
    if markers and messages and messages[-1]["role"] != "assistant":
        messages[-1]["content"] = [_breakpoint("text", messages[-1]["content"])]
    tools = [{"type": "function", "function": _declaration(tool, "parameters")} for tool in conversation.tools]
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    body = {"model": model, **_present(tools=tools), "messages": messages, **streaming}
    return Request("api.openai.com", "/v1/chat/completions", body)


def _chat_messages(turn):
    match turn:
        case User(text):
            return [{"role": "user", "content": text}]
        case Assistant(text, calls, thinking):
            tool_calls = [{"id": call.id, "type": "function", "function": _function(call)} for call in calls]
            optional = _present(reasoning_content=thinking, tool_calls=tool_calls)
            return [{"role": "assistant", "content": text or None, **optional}]
        case Results(results):
            return [{"role": "tool", "tool_call_id": result.call.id, "content": result.text} for result in results]


def responses(conversation, *, model="gpt-5.6-sol", stream=False, markers=False, previous_response_id=None):
    """With `previous_response_id`, only the turns after the assistant's last one are sent."""
    turns = conversation.turns
    if previous_response_id:
        turns = turns[max(index for index, turn in enumerate(turns) if isinstance(turn, Assistant)) + 1 :]
    items = [item for index, turn in enumerate(turns) for item in _responses_items(index, turn)]
    if markers and turns and isinstance(turns[-1], Results):
        items[-1]["output"] = [_breakpoint("input_text", items[-1]["output"])]
    elif markers and turns and isinstance(turns[-1], User):
        items[-1]["content"] = [_breakpoint("input_text", turns[-1].text)]
    tools = [{"type": "function", **_declaration(tool, "parameters")} for tool in conversation.tools]
    body = {"model": model, **_present(instructions=conversation.system, tools=tools), "input": items}
    return Request(
        "api.openai.com", "/v1/responses", body | _present(previous_response_id=previous_response_id, stream=stream)
    )


def _responses_items(index, turn):
    match turn:
        case User(text):
            return [{"type": "message", "role": "user", "content": [_text("input_text", text)]}]
        case Assistant(text, calls, thinking, signature):
            items = []
            if thinking is not None:
                summary = [_text("summary_text", thinking)]
                items += [
                    {"type": "reasoning", "id": f"rs_{index}", "summary": summary, "encrypted_content": signature}
                ]
            if text:
                items += [{"type": "message", "role": "assistant", "content": [_text("output_text", text)]}]
            return items + [{"type": "function_call", "call_id": call.id, **_function(call)} for call in calls]
        case Results(results):
            return [{"type": "function_call_output", "call_id": r.call.id, "output": r.text} for r in results]


def gemini(conversation, *, model="gemini-3.6-flash", stream=False, markers=False, code_assist=False):
    """The format has no markers, so `markers` changes nothing. Of thinking, only the signature is sent back."""
    declarations = [_declaration(tool, "parametersJsonSchema") for tool in conversation.tools]
    body = _present(
        systemInstruction=conversation.system and {"parts": [{"text": conversation.system}]},
        tools=declarations and [{"functionDeclarations": declarations}],
    )
    body["contents"] = [_gemini_content(turn) for turn in conversation.turns]
    method = "streamGenerateContent?alt=sse" if stream else "generateContent"
    if code_assist:
        wrapped = {"model": model, "project": "test-project", "user_prompt_id": "prompt-1", "request": body}
        return Request("cloudcode-pa.googleapis.com", f"/v1internal:{method}", wrapped)
    return Request("generativelanguage.googleapis.com", f"/v1beta/models/{model}:{method}", body)


def _gemini_content(turn):
    match turn:
        case User(text):
            return {"role": "user", "parts": [{"text": text}]}
        case Assistant(text, calls, _, signature):
            parts = [{"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}} for call in calls]
            if parts:
                parts[0]["thoughtSignature"] = signature
            return {"role": "model", "parts": ([{"text": text}] if text else []) + parts}
        case Results(results):
            answers = [
                {"id": r.call.id, "name": r.call.name, "response": {"error" if r.is_error else "output": r.text}}
                for r in results
            ]
            return {"role": "user", "parts": [{"functionResponse": answer} for answer in answers]}


def converse(conversation, *, model="claude-fable-5", stream=False, markers=False):
    """Cache points go where agents put them: after the system prompt and after the last block."""
    system = [{"text": conversation.system}] if conversation.system else []
    messages = []
    for message in map(_converse_message, conversation.turns):
        if messages and messages[-1]["role"] == message["role"]:  # roles must alternate
            messages[-1]["content"] += message["content"]
        else:
            messages.append(message)
    if markers:
        for parts in filter(None, (system, messages[-1]["content"] if messages else [])):
            parts.append({"cachePoint": {"type": "default"}})
    specs = [_declaration(tool, "inputSchema") | {"inputSchema": {"json": tool.schema}} for tool in conversation.tools]
    head = _present(system=system, toolConfig=specs and {"tools": [{"toolSpec": spec} for spec in specs]})
    body = {"inferenceConfig": {"maxTokens": 1024}, **head, "messages": messages}
    path = f"/model/us.anthropic.{model}/converse{'-stream' * stream}"
    return Request("bedrock-runtime.us-east-1.amazonaws.com", path, body)


def _converse_message(turn):
    match turn:
        case User(text):
            return {"role": "user", "content": [{"text": text}]}
        case Assistant(text, calls, thinking, signature):
            reasoning = {"reasoningContent": {"reasoningText": {"text": thinking, "signature": signature}}}
            content = [reasoning] * (thinking is not None) + [{"text": text}] * bool(text)
            content += [{"toolUse": {"toolUseId": c.id, "name": c.name, "input": c.arguments}} for c in calls]
            return {"role": "assistant", "content": content}
        case Results(results):
            answers = [
                {"toolUseId": r.call.id, "content": [{"text": r.text}], **_present(status="error" * r.is_error)}
                for r in results
            ]
            return {"role": "user", "content": [{"toolResult": answer} for answer in answers]}


# The vendors' own formats, which most tests cover. The tests of the promises cover ALL_FORMATS.
FORMATS = {"anthropic": anthropic, "chat": chat, "responses": responses, "gemini": gemini}
ALL_FORMATS = FORMATS | {"converse": converse}


def render(conversation, wire_format, **options):
    """The request for `conversation` in one of ALL_FORMATS. Each takes `model`, `stream` and `markers`."""
    return ALL_FORMATS[wire_format](conversation, **options)


def _text(kind, text):
    return {"type": kind, "text": text}


def _breakpoint(kind, text):
    return _text(kind, text) | {"prompt_cache_breakpoint": {"mode": "explicit"}}


def _declaration(tool, schema_key):
    return {"name": tool.name, "description": tool.description, schema_key: tool.schema}


def _function(call):
    return {"name": call.name, "arguments": json.dumps(call.arguments)}


def _present(**fields):
    return {name: value for name, value in fields.items() if value}
