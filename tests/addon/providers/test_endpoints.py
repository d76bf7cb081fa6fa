"""Addresses are only worked out here; nothing is sent."""

import pytest

from pxcache_addon.providers.endpoints import find_endpoint

VENDORS = ("ANTHROPIC", "OPENAI", "GOOGLE", "DEEPSEEK", "OPENROUTER", "ZAI")
KEYS = {f"{vendor}_API_KEY": f"{vendor.lower()}-key\r\n" for vendor in VENDORS}


@pytest.mark.parametrize(
    ("model", "base_url", "url", "key"),
    [
        ("claude-fable-5", "", "https://api.anthropic.com/v1/messages", "anthropic-key"),
        ("gpt-5.5", "", "https://api.openai.com/v1/responses", "openai-key"),
        (
            "models/gemini-9",
            "",
            "https://generativelanguage.googleapis.com/v1beta/models/gemini-9:generateContent",
            "google-key",
        ),
        ("deepseek-flash", "", "https://api.deepseek.com/v1/chat/completions", "deepseek-key"),
        ("glm-5.1", "", "https://api.z.ai/api/paas/v4/chat/completions", "zai-key"),
        ("anthropic/claude-fable-5", "", "https://openrouter.ai/api/v1/chat/completions", "openrouter-key"),
        ("gpt-5.5", "https://openrouter.ai/api/v1", "https://openrouter.ai/api/v1/chat/completions", "openrouter-key"),
        ("claude-fable-5", "https://g.test/v1/", "https://g.test/v1/messages", "anthropic-key"),
        ("claude-fable-5", "https://g.test/v1/a", "https://g.test/v1/a/v1/messages", "anthropic-key"),
        ("llama", "http://localhost:8080", "http://localhost:8080/v1/chat/completions", ""),
        ("Qwen/Qwen3", "http://localhost:8080/v1", "http://localhost:8080/v1/chat/completions", ""),
    ],
)
def test_the_model_and_base_url_pick_the_address_and_key(model, base_url, url, key):
    endpoint = find_endpoint(model, KEYS, base_url=base_url)
    assert (endpoint.origin + endpoint.path, endpoint.key) == (url, key)
    assert "-key" not in repr(endpoint)


def test_a_gateways_key_is_not_sent_to_the_vendor():
    assert find_endpoint("claude-fable-5", KEYS | {"ANTHROPIC_BASE_URL": "https://g.test"}).host == "g.test"


@pytest.mark.parametrize(
    ("model", "environ", "options", "message"),
    [
        ("gemini-9", {}, {}, "set GEMINI_API_KEY or GOOGLE_API_KEY"),
        ("llama", KEYS, {}, "give --base-url"),
        ("gemini-9", KEYS, {"wire_format": "anthropic"}, "give --base-url"),
        ("gpt-5.5", {"OPENAI_API_KEY": "secret\nmore"}, {}, "a character that no key has"),
        ("gpt-5.5", KEYS, {"key_variable": "sk-secret"}, "the variable of --key-env"),
        ("gpt-5.5", KEYS, {"base_url": "g.test/secret"}, "must look like"),
        ("gpt-5.5", KEYS, {"base_url": "https://g.test:secret"}, "must look like"),
        ("gpt-5.5", KEYS, {"base_url": "https://me:secret@g.test"}, "no user name"),
        ("gpt-5.5", KEYS, {"base_url": "https://g.test?key=secret"}, "no user name"),
    ],
)
def test_a_fault_is_named_without_its_secret(model, environ, options, message):
    with pytest.raises(ValueError, match=message) as raised:
        find_endpoint(model, environ, **options)
    assert "secret" not in str(raised.value)
