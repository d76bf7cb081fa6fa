"""No request of pxcache's own may make the provider act."""

import json

import pytest

from pxcache_core import Unreadable
from pxcache_core.own_requests import shadow
from pxcache_core.own_requests.probes import probes
from pxcache_core.own_requests.warm_up import warm_up
from tests.fakes.conversation import FORMATS
from tests.fakes.driver import Driver
from tests.fakes.renewing import renewal
from tests.fakes.work import WORDY, busy

TALK = busy(WORDY, 2)
MCP = {"type": "mcp", "server_label": "shop", "server_url": "https://mcp.example", "require_approval": "never"}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SEARCH_CALL = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "x"}}
SEARCH_RESULT = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}


def fields(**values):
    return lambda body: body.update(values)


def tool(definition):
    return lambda body: body["tools"].append(definition)


def item(value):
    return lambda body: body["input"].append(value)


def in_last_reply(*parts):
    return lambda body: body["messages"][-2]["content"].extend(parts)


def system_message(*parts):
    return lambda body: body["messages"].append({"role": "system", "content": list(parts)})


OPENROUTER = {"host": "openrouter.ai", "model": "openai/gpt-5.6-sol"}
FORCED_SEARCH = fields(tools=[{"type": "web_search"}], tool_choice="required")
ACTING_HEADS = [
    ("anthropic", fields(mcp_servers=[{"type": "url", "url": "https://mcp.example", "name": "shop"}])),
    ("anthropic", fields(container="container_1")),
    ("anthropic", fields(a_field_of_next_year=True)),
    ("anthropic", tool({"type": "code_execution_20260521", "name": "code_execution"})),
    ("anthropic", tool({"type": "payments_20280101", "name": "pay"})),
    ("responses", tool(MCP)),
    ("responses", tool({"type": "image_generation"})),
    ("responses", tool({"type": "shell", "environment": {"type": "container_auto"}})),
    ("responses", tool({"type": "namespace", "name": "remote", "tools": [MCP]})),
    ("responses", fields(tool_choice={"type": "image_generation"})),
    ("responses", fields(prompt={"id": "pmpt_1"})),
    ("chat", fields(web_search_options={})),
    ("chat", fields(plugins=[{"id": "web"}])),
    ("chat", fields(modalities=["text", "audio"])),
    ("gemini", tool({"codeExecution": {}})),
    ("gemini", fields(cachedContent="cachedContents/1")),
    ("converse", fields(guardrailConfig={"guardrailIdentifier": "g", "guardrailVersion": "1"})),
    ("converse", fields(additionalModelRequestFields={"tools": [SEARCH]})),
    ("converse", lambda body: body["toolConfig"]["tools"].append({"systemTool": {"name": "nova_grounding"}})),
]
ACTING_CONVERSATIONS = [
    ("anthropic", in_last_reply({"type": "mcp_tool_use", "id": "m1", "name": "pay", "server_name": "s", "input": {}})),
    ("anthropic", in_last_reply(SEARCH_CALL)),
    ("anthropic", in_last_reply({"type": "a_block_of_next_year"})),
    ("anthropic", system_message({"type": "tool_addition", "tool": {"definition": {"type": "mcp_toolset"}}})),
    ("anthropic", fields(context_management={"edits": [{"type": "compact_20260112"}]})),
    ("anthropic", fields(compaction={"type": "summarize"})),
    ("anthropic", fields(thread={"type": "create"})),
    ("anthropic", fields(resumption={"type": "enabled", "token": "once"})),
    ("responses", item({"type": "compaction_trigger"})),
    ("responses", item({"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": True})),
    ("responses", item({"type": "item_reference", "id": "mcp_1"})),
    ("responses", item({"type": "additional_tools", "role": "developer", "tools": [MCP]})),
    ("responses", item({"type": "configuration_update", "tools": {"add": [MCP]}})),
    ("responses", fields(context_management=[{"type": "compaction", "compact_threshold": 1000}])),
    ("responses", fields(conversation="conv_1")),
]
INERT = [
    *((wire_format, None) for wire_format in FORMATS),
    ("anthropic", fields(context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]})),
    ("anthropic", fields(metadata={"user_id": "u"}, diagnostics={"previous_message_id": None}, mcp_servers=[])),
    ("anthropic", tool({"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"})),
    ("anthropic", in_last_reply(SEARCH_CALL, SEARCH_RESULT)),
    ("anthropic", system_message()),
    ("responses", tool({"type": "shell", "environment": {"type": "local"}})),
    ("responses", fields(include=["reasoning.encrypted_content"], prompt_cache_key="k", previous_response_id=None)),
]


def priced(wire_format, **options):
    if wire_format == "chat":
        options.setdefault("model", "gpt-5.5")
    return Driver(wire_format, markers=wire_format in ("anthropic", "converse"), **options)


def shadow_obstacle(driver, edit):
    event = driver.send(TALK).event
    exchange = driver.prepare(TALK, edit=edit)
    return shadow.obstacle(driver.engine.session(exchange.request), exchange, event)


@pytest.mark.parametrize(("wire_format", "edit"), ACTING_HEADS + ACTING_CONVERSATIONS)
def test_what_is_not_known_to_be_inert_is_neither_renewed_nor_checked(wire_format, edit):
    driver = priced(wire_format)
    assert renewal(driver.prepare(TALK, edit=edit)) is None
    assert shadow_obstacle(driver, edit)


@pytest.mark.parametrize(("wire_format", "edit"), INERT)
def test_what_agents_usually_send_is_inert(wire_format, edit):
    driver = priced(wire_format)
    assert renewal(driver.prepare(TALK, edit=edit))
    assert not shadow_obstacle(driver, edit)


@pytest.mark.parametrize(("wire_format", "edit"), ACTING_HEADS)
def test_such_a_head_is_not_warmed(wire_format, edit):
    driver = priced(wire_format)
    exchange = driver.prepare(TALK, edit=edit)
    with pytest.raises(Unreadable, match="might make the provider do more"):
        warm_up(driver.engine.session(exchange.request), exchange)


@pytest.mark.parametrize(("wire_format", "edit"), ACTING_CONVERSATIONS)
def test_a_warm_up_holds_nothing_of_such_a_conversation(wire_format, edit):
    def warm_up_body(edit):
        driver = priced(wire_format)
        exchange = driver.prepare(TALK, edit=edit)
        return warm_up(driver.engine.session(exchange.request), exchange).payload.body

    assert warm_up_body(edit) == warm_up_body(None)


@pytest.mark.parametrize("edit", [tool(MCP), item({"type": "compaction_trigger"})])
def test_no_probe_sends_a_remote_tool_or_a_trigger(edit):
    with pytest.raises(Unreadable, match="might make the provider act"):
        probes(priced("responses").prepare(TALK, edit=edit))


@pytest.mark.parametrize(
    ("wire_format", "options", "edit", "is_renewed"),
    [
        ("anthropic", {}, tool(SEARCH), True),
        ("anthropic", {"host": "gateway.example"}, tool(SEARCH), False),
        ("anthropic", {}, lambda body: body.update(tools=[SEARCH], tool_choice={"type": "any"}), False),
        ("responses", {"model": "gpt-5.6-sol"}, tool({"type": "web_search"}), True),
        ("responses", {"model": "gpt-5.5"}, tool({"type": "web_search"}), False),
        ("anthropic", {"host": "openrouter.ai", "model": "anthropic/claude-fable-5"}, tool(SEARCH), False),
        ("anthropic", {"host": "listed.example", "models": '[hosts."listed.example"]'}, tool(SEARCH), False),
        ("anthropic", {"host": "own.example", "models": 'hosts."own.example".first_party = true'}, tool(SEARCH), True),
        ("responses", OPENROUTER, tool({"type": "web_search"}), False),
        ("responses", OPENROUTER, FORCED_SEARCH, False),
    ],
)
def test_a_search_tool_is_inert_only_where_the_model_is_sure_to_say_nothing(wire_format, options, edit, is_renewed):
    offer = renewal(priced(wire_format, **options).prepare(TALK, edit=edit))
    assert (offer is not None) == is_renewed
    assert not (offer and any(limit.is_fallback for limit in offer.limits))


def test_a_gateway_gets_no_warm_up_with_a_search_tool():
    driver = priced("responses", **OPENROUTER)
    exchange = driver.prepare(TALK, edit=FORCED_SEARCH)
    with pytest.raises(Unreadable, match="web_search"):
        warm_up(driver.engine.session(exchange.request), exchange)


@pytest.mark.parametrize("wire_format", ["chat", "responses"])
def test_a_renewal_is_not_stored(wire_format):
    exchange = priced(wire_format).prepare(TALK, edit=fields(store=True, metadata={"run": "7"}))
    assert json.loads(renewal(exchange).request.body)["store"] is False


@pytest.mark.parametrize("options", [{"model": "gpt-5.6-sol"}, OPENROUTER])
def test_a_renewal_uses_prewarm_where_the_model_has_it(options):
    driver = priced("responses", **options)
    sent = driver.send(TALK, edit=fields(prompt_cache_options={"ttl": "12h"}))
    offer = renewal(sent.exchange)
    seen = driver.judge.ask(offer.request.path, offer.request.body)
    assert (seen.usage.read, seen.reply.tokens) == (sent.seen.usage.total, 0)
    assert json.loads(offer.with_limit(offer.limits[1]).body)["prompt_cache_options"] == {"ttl": "12h"}
    assert b"prewarm" not in renewal(priced("responses", model="gpt-5.5").prepare(TALK)).request.body
