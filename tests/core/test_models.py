import re
from datetime import UTC, datetime
from pathlib import Path

import genai_prices
import pytest

from pxcache_core import models, tables, tools
from pxcache_core.models import ModelTable, plain_id
from pxcache_core.tables import TableError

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
        ("claude-fable-5-1", 10, 0.025, 512, 1_000_000, True, "5x8"),
        ("claude-opus-5-6", 4, 0.05, 512, 1_000_000, True, "14px"),
        ("claude-opus-4-6", 5, 0.1, 4096, 1_000_000, False, "14px"),
        ("claude-haiku-4-5", 1, 0.1, 4096, 200_000, False, "5x8"),
        ("claude-sonnet-4-0", None, 0.1, 1024, 200_000, False, None),
        ("claude-4-opus", None, 0.1, 1024, 200_000, False, None),
        ("claude-opus-9", None, 0.1, 512, 1_000_000, True, None),
        ("gpt-5.6-sol", 5, 0.1, 1024, 1_000_000, False, "14px"),
        ("deepseek-v4-pro", 0.66, 0.033, 64, 1_000_000, False, None),
        ("gemini-4-neon", 3, 0.05, 4096, 1_000_000, False, "5x8"),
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
    ],
)
def test_known_hosts(host, known):
    assert TABLE.knows_host(host) is known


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
                compared += 1
    assert compared >= 6 * 30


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
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    entries = (models.Model, models.CacheRules, models.Vision, models.Surcharge, models.Host, tools._Tool)
    fields = {field for entry in entries for field in entry.__struct_fields__} - {"name", "host"}
    assert {field for field in fields | set(tools.Action) if f"`{field}`" not in manual} == set()
    for example in re.findall(r"```toml\n(.*?)```", manual, re.DOTALL):
        (tools.Toolbook if "[agents" in example else ModelTable)(example)
