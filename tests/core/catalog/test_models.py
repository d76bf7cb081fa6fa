import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import genai_prices
import pytest

from pxcache_core.agents import tools
from pxcache_core.catalog import models, tables
from pxcache_core.catalog.models import ModelTable, plain_id
from pxcache_core.catalog.tables import TableError
from pxcache_core.formats import route

TABLE = ModelTable()
PRICES_CHECKED = datetime(2026, 12, 23, 12, tzinfo=UTC)  # a weekday, off-peak
VENDORS = {
    "claude": ("anthropic", "api.anthropic.com"),
    "gpt": ("openai", "api.openai.com"),
    "deepseek": ("deepseek", "api.deepseek.com"),
    "gemini": ("google", "generativelanguage.googleapis.com"),
    "grok": ("x-ai", "api.x.ai"),
    "glm": ("zai", "api.z.ai"),
    "kimi": ("moonshotai", "api.moonshot.ai"),
}


@pytest.mark.parametrize(
    ("model_id", "plain"),
    [
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "claude-sonnet-4-5"),
        ("us-gov.anthropic.claude-opus-4-6-v1", "claude-opus-4-6"),
        ("anthropic/claude-opus-4.5:thinking", "claude-opus-4-5"),
        ("claude-opus-4-5@20251101", "claude-opus-4-5"),
        ("claude-fable-5[1m]", "claude-fable-5"),
        ("models/gemini-3.1-pro-preview", "gemini-3-1-pro"),
        ("GPT-4o-2024-08-06", "gpt-4o"),
        ("deepseek-v3", "deepseek-v3"),
        ("qwen3:8b", "qwen3:8b"),
    ],
)
def test_an_id_is_matched_without_vendor_or_release(model_id, plain):
    assert plain_id(model_id) == plain


@pytest.mark.parametrize(
    ("name", "price", "read", "minimum", "window", "binds", "font"),
    [
        ("claude-fable-5", 10, 0.1, 512, 1_000_000, False, "5x8"),
        ("claude-fable-5-1", 10, 0.025, 512, 1_000_000, True, "14px"),
        ("claude-opus-5-6", 4, 0.05, 512, 1_000_000, True, "14px"),
        ("claude-opus-4-6", 5, 0.1, 4096, 1_000_000, False, "14px"),
        ("claude-haiku-4-5", 1, 0.1, 4096, 200_000, False, "14px"),
        ("claude-sonnet-4-0", 3, 0.1, 1024, 200_000, False, None),
        ("claude-4-opus", 15, 0.1, 1024, 200_000, False, None),
        ("claude-opus-9", None, 0.1, 512, 1_000_000, True, None),
        ("gpt-5.6-sol", 5, 0.1, 1024, 1_050_000, False, "14px"),
        ("gpt-5.6", 5, 0.1, 1024, 1_050_000, False, "14px"),
        ("deepseek-v4-pro", 0.66, 0.033, 64, 1_000_000, False, None),
        ("gemini-4-neon", 3, 0.05, 4096, 1_048_576, False, "14px"),
        ("gemini-3.6-flash", 0.75, 0.1, 4096, 1_000_000, False, "5x8"),
        ("gpt-6.2-astra", 8, 0.05, 1024, 1_050_000, False, "14px"),
        ("openai/gpt-4o:free", None, 0.1, 1024, 400_000, False, None),
        ("llama", None, 0.1, 0, 200_000, False, None),
    ],
)
def test_a_models_rules(name, price, read, minimum, window, binds, font):
    model = TABLE.find("", name)
    assert (model.price, model.cache.read, model.cache.minimum, model.window) == (price, read, minimum, window)
    assert (model.binds_thinking, model.vision and model.vision.font) == (binds, font)


def shipped_ids():
    for name in tables.load("models.toml")["models"]:
        if choice := re.search(r"\[(.+)\]", name):
            yield from (
                plain for digit in range(10) if re.fullmatch(name, plain := name.replace(choice[0], str(digit)))
            )
        elif "*" not in name:
            yield name


def test_only_models_whose_reading_is_published_are_marked_so():
    marked = [name for name in shipped_ids() if (vision := TABLE.find("", name).vision) and vision.reading_published]
    assert marked == ["claude-fable-5", "gemini-3-6-flash", "gemini-3-7-flash"]


@pytest.mark.parametrize(
    ("name", "tokens"), [("claude-fable-5", 1456 + 3), ("gpt-5.6-sol", 1353), ("gemini-3.6-flash", 1120)]
)
def test_the_cost_of_the_reference_page(name, tokens):
    assert TABLE.find("", name).vision.tokens([(1568, 728)]) == tokens


def test_the_host_decides_what_an_id_means():
    assert TABLE.find("api.deepseek.com", "claude-opus-5").name == "deepseek-v4-pro"
    assert TABLE.find("api.deepseek.com", "claude-fable-5-1").name == "deepseek-flash"
    assert TABLE.find("api.githubcopilot.com", "claude-fable-5").vision is None
    assert not TABLE.find("chatgpt.com", "gpt-5.5").host.takes_new_fields
    assert not TABLE.find("gateway.example", "gpt-5.5").host.trusts_model_id


@pytest.mark.parametrize(
    ("host", "known"),
    [
        ("API.anthropic.com", True),
        ("eu.api.openai.com", True),
        ("us-east5-aiplatform.googleapis.com", True),
        ("bedrock-runtime.eu-west-1.amazonaws.com", True),
        ("api.anthropic.com.example", False),
        ("storage.googleapis.com", False),
        ("s3.eu-west-1.amazonaws.com", False),
        ("oss-cn-beijing.aliyuncs.com", False),
        ("bedrock-runtime.us-gov-west-1.amazonaws.com", True),
        ("bedrock-runtime.s3.amazonaws.com", False),
        ("bedrock-runtime.s3-us-west-2.amazonaws.com", False),
        ("bedrock-runtime.us-shop.s3.us-east-1.amazonaws.com", False),
        ("bedrock-runtime-fips.shop.us-east-1.elb.amazonaws.com", False),
    ],
)
def test_known_hosts(host, known):
    assert TABLE.knows_host(host) is known


@pytest.mark.parametrize(
    ("url", "wire"),
    [
        *((f"api.{name}.ai/v1/chat/completions", "chat") for name in ("mistral", "cerebras", "meta")),
        ("api.groq.com/openai/v1/responses", "responses"),
        ("api.fireworks.ai/inference/v1/chat/completions", "chat"),
        ("api.perplexity.ai/chat/completions", "chat"),
        ("api.together.xyz/v1/chat/completions", "chat"),
        ("api.minimax.io/anthropic/v1/messages", "anthropic"),
        ("api.minimaxi.com/v1/chat/completions", "chat"),
        ("shop.cognitiveservices.azure.com/openai/deployments/a/chat/completions?api-version=1", "chat"),
        ("opencode.ai/zen/v1/messages", "anthropic"),
        ("ai-gateway.vercel.sh/v1/messages", "anthropic"),
        ("api.kilo.ai/api/gateway/chat/completions", "chat"),
        ("dashscope.aliyuncs.com/compatible-mode/v1/chat/completions", "chat"),
        ("dashscope-intl.aliyuncs.com/compatible-mode/v1/chat/completions", "chat"),
        ("integrate.api.nvidia.com/v1/chat/completions", "chat"),
        ("ollama.com/v1/chat/completions", "chat"),
        ("bedrock-runtime-fips.us-east-1.amazonaws.com/model/amazon.nova-pro-v1%3A0/converse", "converse"),
    ],
)
def test_a_host_s_own_url_is_an_llm_call(url, wire):
    host, _, path = url.partition("/")
    assert (TABLE.knows_host(host), route(f"/{path}").wire.name) == (True, wire)


def test_a_host_may_have_a_cache_minimum_of_its_own():
    on_bedrock = TABLE.find("bedrock-runtime.us-east-1.amazonaws.com", "us.anthropic.claude-opus-4-7-v1:0")
    assert (on_bedrock.cache.minimum, TABLE.find("api.anthropic.com", "claude-opus-4-7").cache.minimum) == (4096, 2048)


@pytest.mark.parametrize(
    ("name", "size", "when", "dollars"),
    [
        ("gpt-5.5", 272_000, "2026-12-23T12:00Z", 5),
        ("gpt-5.5", 272_001, "2026-12-23T12:00Z", 10),
        ("deepseek-v4-pro", 1, "2026-12-23T03:59Z", 1.32),
        ("deepseek-v4-pro", 1, "2026-12-23T04:00Z", 0.66),
        ("deepseek-v4-pro", 1, "2026-12-26T03:59Z", 0.66),
        ("gemini-3.6-flash", 1, "2027-01-01T00:00Z", 1.5),
        ("llama", 1, "2026-12-23T12:00Z", None),
    ],
)
def test_the_price_of_a_million_tokens_follows_size_and_time(name, size, when, dollars):
    assert TABLE.find("", name).dollars(1e6, size, datetime.fromisoformat(when).timestamp()) == dollars


@pytest.mark.parametrize(("lifetime", "price", "seconds"), [("", 1.25, 300), ("1h", 2, 3600), ("forever", 1.25, 300)])
def test_a_write_is_priced_by_its_lifetime(lifetime, price, seconds):
    rules = TABLE.find("", "claude-fable-5").cache
    assert (rules.write_price(lifetime), rules.seconds(lifetime)) == (price, seconds)


def test_prices_agree_with_genai_prices_on_the_day_they_were_checked():
    """That package dates its changes, so a later release says the same of this day. It may add or drop models."""
    compared = 0
    for name in shipped_ids():
        vendor, host = VENDORS[name.partition("-")[0]]
        model, cache = (found := TABLE.find(host, name)), found.cache
        their_id = name if vendor == "anthropic" else re.sub(r"(?<=\d)-(?=\d)", ".", name)
        ratios = {"output_tokens": 1, "cache_read_tokens": cache.read, "cache_write_tokens": cache.write_price()}
        for size in (1000, 300_000) if model.price else ():
            for field, ratio in ratios.items():
                usage = genai_prices.Usage(input_tokens=size, **{field: size})
                try:
                    theirs = genai_prices.calc_price(
                        usage, their_id, provider_id=vendor, genai_request_timestamp=PRICES_CHECKED
                    )
                except LookupError:
                    continue
                ours = model.dollars(size * ratio, size, PRICES_CHECKED.timestamp())
                assert ours == pytest.approx(float(theirs.input_price), rel=0.02), (name, size, field)
                ours = model.output_dollars(size * (field == "output_tokens"), size, PRICES_CHECKED.timestamp())
                assert ours == pytest.approx(float(theirs.output_price)), (name, size)
                compared += 1
    assert compared >= 6 * 30


@pytest.mark.parametrize(
    ("host", "name", "price", "read", "output"),
    [
        ("generativelanguage.googleapis.com", "gemini-3.1-pro-preview-customtools", 2, 0.2, 12),
        ("localhost", "models/gemini-3.1-pro-preview-customtools", 2, 0.2, 12),
        ("api.openai.com", "gpt-4o-mini-2024-07-18", 0.15, 0.075, 0.6),
        ("chatgpt.com", "gpt-5.1-codex-mini", 0.25, 0.025, 2),
        ("gateway.example", "openai/o3", 2, 0.5, 8),
        ("api.anthropic.com", "claude-opus-4-1[1m]", 15, 1.5, 75),
        ("bedrock-runtime.us-east-1.amazonaws.com", "us.anthropic.claude-sonnet-4-20250514-v1:0", 3, 0.3, 15),
        ("api.groq.com", "llama-3.3-70b-versatile", 0.59, 0.59, 0.79),
    ],
)
def test_a_model_that_the_table_does_not_price_has_its_list_price(host, name, price, read, output):
    model = TABLE.find(host, name)
    assert (model.price, model.price * model.cache.read, model.price * model.output) == pytest.approx(
        (price, read, output)
    )


@pytest.mark.parametrize("name", ["deepseek-r1:8b", "llama-3.3-70b-versatile", "gpt-house", ""])
def test_a_local_or_unknown_model_has_no_price(name):
    assert TABLE.find("localhost", name).price is None


def test_every_makers_listed_model_costs_what_genai_prices_says_now_and_later():
    from genai_prices.data import providers

    hosts = dict(VENDORS.values()) | {"mistral": "api.mistral.ai", "groq": "api.groq.com"}
    del hosts["deepseek"]  # its hours differ
    shipped, compared = set(shipped_ids()), 0
    for provider in (provider for provider in providers if provider.id in hosts):
        for listed in provider.models:
            if plain_id(listed.id) in shipped or provider.find_model(listed.id) is not listed:
                continue
            for size, when in ((1000, PRICES_CHECKED), (300_000, PRICES_CHECKED.replace(year=2027))):
                usage = genai_prices.Usage(input_tokens=size, output_tokens=500)
                theirs = listed.calc_price(usage, provider, genai_request_timestamp=when)
                if theirs.input_price:
                    model, at = TABLE.find(hosts[provider.id], listed.id), when.timestamp()
                    ours = model.dollars(size, size, at), model.output_dollars(500, size, at)
                    assert ours == pytest.approx((float(theirs.input_price), float(theirs.output_price))), listed.id
                    compared += 1
    assert compared > 300


def makers_models():
    """Yields the maker's host and each model that genai-prices has a price for."""
    from genai_prices.data import providers

    hosts = dict(VENDORS.values())
    for provider in providers:
        for listed in provider.models if provider.id in hosts else ():
            if provider.find_model(listed.id) is listed and listed.get_prices(PRICES_CHECKED).input_mtok:
                yield hosts[provider.id], provider, listed


def spellings(clause):
    """Yields the names that one of genai-prices' matching rules spells out."""
    for name, value in vars(clause).items():
        if name in ("or_", "and_"):
            for part in value:
                yield from spellings(part)
        elif name != "regex" and value[-1] not in "@-:":
            yield value


def test_every_other_name_of_a_model_has_that_models_rules():
    shipped = set(shipped_ids())
    compared = 0
    for _, provider, listed in makers_models():
        usual = TABLE.find("", listed.id)
        for name in spellings(listed.match):
            if plain_id(listed.id) in shipped and provider.find_model(name.lower()) is listed:
                other = TABLE.find("", name)
                assert (other.cache, other.window) == (usual.cache, usual.window), name
                assert other.tokenizer == usual.tokenizer, name
                assert other.binds_thinking >= usual.binds_thinking, name
                compared += 1
    assert compared > 150


def test_windows_agree_with_genai_prices():
    compared = 0
    for host, _, listed in makers_models():
        if listed.context_window:
            least = 0 if TABLE.find(host, "").host.trusts_model_id else 128_000
            assert TABLE.find(host, listed.id).window == max(listed.context_window, least), listed.id
            compared += 1
    assert compared > 150


def test_a_gateway_may_serve_a_larger_model_under_an_old_name():
    assert TABLE.find("api.openai.com", "gpt-4").window == 8192
    assert TABLE.find("gateway.example", "gpt-4").window == 128_000
    assert ModelTable('models."gpt-4".window = 9000').find("gateway.example", "gpt-4").window == 9000


def test_every_openai_model_that_bills_cache_writes_takes_breakpoints():
    names = [
        listed.id
        for _, provider, listed in makers_models()
        if provider.id == "openai" and listed.get_prices(PRICES_CHECKED).cache_write_mtok
    ]
    assert len(names) > 15
    for name in [*names, "gpt-5.6", "openai/gpt-5.6-2026-07-01", "gpt-6.9-sol", "gpt-7"]:
        cache = TABLE.find("api.openai.com", name).cache
        assert (cache.kind, cache.breakpoints, cache.write_price()) == ("requests", True, 1.25), name
    assert not TABLE.find("api.openai.com", "gpt-5.5-pro").cache.breakpoints


def test_a_list_price_stands_under_the_familys_cache_rules_and_the_users_own():
    table = ModelTable('models."gpt-*".cache.read = 0.3\nmodels."gemini-3.1-pro".price = 1\nmodels.o3.price = 7')
    mini = table.find("api.openai.com", "gpt-4o-mini")
    assert (mini.price, mini.cache.read, mini.cache.minimum, mini.cache.lifetime) == (0.15, 0.3, 1024, "30m")
    assert (table.find("", "gemini-3.1-pro-preview-customtools").price, table.find("", "o3").price) == (1, 7)
    assert not TABLE.find("api.groq.com", "llama-3.3-70b-versatile").cache.lifetime_published


def test_genai_prices_is_not_loaded_for_a_model_that_the_table_prices():
    find = "m.ModelTable().find('api.anthropic.com', name) for name in ('claude-opus-5-5', '')"
    code = f"import sys, pxcache_core.catalog.models as m; [{find}]; sys.exit('genai_prices' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("host", "name", "tiers", "price"),
    [
        ("api.openai.com", "gpt-5.5", ("priority",), 12.5),
        ("api.openai.com", "gpt-5.6-sol", ("flex",), 2.5),
        ("api.openai.com", "gpt-6.2-sol", ("ultrafast",), 6),
        ("api.openai.com", "gpt-4o-mini", ("priority",), 0.25),
        ("eu.api.openai.com", "gpt-5.5", ("flex",), 2.75),
        ("eu.api.openai.com", "gpt-5", (), 1.25),
        ("api.anthropic.com", "claude-opus-5-5", ("fast", "regional"), 8.8),
        ("api.anthropic.com", "claude-opus-5-5", ("priority",), 4),
        ("us-east5-aiplatform.googleapis.com", "claude-opus-5-5", ("regional",), 4.4),
        ("aiplatform.googleapis.com", "claude-opus-5-5", (), 4),
        ("bedrock-runtime.eu-west-1.amazonaws.com", "eu.anthropic.claude-opus-5-5", (), 4.4),
        ("bedrock-runtime.eu-west-1.amazonaws.com", "global.anthropic.claude-opus-5-5", (), 4),
        ("api.anthropic.com", "eu.anthropic.claude-opus-5-5", (), 4.4),
        ("api.anthropic.com", "us.anthropic.claude-opus-5-5", ("regional",), 4.4),
        ("api.anthropic.com", "global.anthropic.claude-opus-5-5", (), 4),
        ("gateway.test", "bedrock/apac.anthropic.claude-sonnet-4-5-20250929-v1:0", (), 3.3),
        ("", "arn:aws:bedrock:us-east-1:1:inference-profile/jp.anthropic.claude-sonnet-4-6", (), 3.3),
        ("", "us.anthropic.claude-sonnet-4-20250514-v1:0", (), 3),
        ("", "us.openai.gpt-6.2-sol", (), 2.2),
        ("", "us.xai.grok-4.6", (), 2.2),
        ("generativelanguage.googleapis.com", "gemini-4-neon", ("priority",), 5.4),
    ],
)
def test_a_service_tier_has_its_own_price(host, name, tiers, price):
    assert TABLE.find(host, name).at_tiers(tiers).price == pytest.approx(price)


@pytest.mark.parametrize(
    "name", ["claude-opus-5-5", "Claude-Opus-5.5-20261001", "claude-opus-5-[56]", "claude-opus-5-*"]
)
def test_an_override_changes_only_what_it_names(name):
    table = ModelTable(f'[models."{name}"]\nprice = 3\ncache.minimum = 7')
    model = table.find("", "claude-opus-5-9" if "*" in name else "claude-opus-5-5")
    assert (model.price, model.cache.minimum, model.binds_thinking, model.cache.kind) == (3, 7, True, "explicit")


def test_a_user_adds_models_and_hosts():
    table = ModelTable(
        """
        [models."house:70b"]
        like = "gpt-5.6-sol"
        vision = false
        [hosts."LLM.example"]
        aliases = { "Team.Default" = "gpt-5.6-sol" }
        """
    )
    assert (table.find("", "house:70b").price, table.find("", "house:70b").vision) == (5, None)
    assert table.find("", "house:8b").price is None
    assert table.knows_host("llm.example")
    assert table.find("llm.example", "team.default").vision.font == "14px"


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("[models", "not TOML: .*"),
        ("[model.a]", "unknown section 'model'; the sections are models, hosts"),
        ("models = 3", "models: Expected `object`"),
        ("models.a = 3", r"models\.a: Expected `object`"),
        ("models.a.prize = 3", r"models\.a: .*unknown field `prize`"),
        ("models.a.price = -1", r"models\.a: .*>= 0.*price"),
        ("models.a.price = inf", r"models\.a: .*price"),
        ("models.a.cache.write = { hour = 2 }", r"models\.a: .*cache\.write"),
        ("models.a.vision.width = 1", r"models\.a: .*vision"),
        ('models.a.like = "b"', r"models\.a: `like` must name another entry.*'b'"),
        ('models.a.like = "a"', "form no loop"),
        ('hosts.h.takes_images = "no"', r"hosts\.h: Expected `bool`.*takes_images"),
    ],
)
def test_a_bad_table_is_refused_with_the_entry_and_the_cause(toml, message):
    with pytest.raises(TableError, match=message):
        ModelTable(toml)


def test_the_manual_names_every_field_and_its_examples_load():
    manual = (Path(__file__).parents[3] / "docs/reference/models.md").read_text(encoding="utf-8")
    entries = (
        models.Model,
        models.CacheRules,
        models.Vision,
        models.Surcharge,
        models.Host,
        tools._Tool,
        tools.Toolset,
    )
    fields = {field for entry in entries for field in entry.__struct_fields__} - {"name", "host"}
    assert {field for field in fields | set(tools.Action) if f"`{field}`" not in manual} == set()
    for example in re.findall(r"```toml\n(.*?)```", manual, re.DOTALL):
        (tools.ToolCatalog if example.startswith(("[agents", "[toolsets")) else ModelTable)(example)
