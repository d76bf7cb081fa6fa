import pytest

from pxcache_addon.files.redaction import redact


@pytest.mark.parametrize(
    "text",
    [
        'password = "two hunter2"',
        '{"apiKey": "a\\"hunter2", "name": "x"}',
        "export DB_PASS=hunter2",
        "SECRET_KEY_BASE ?= hunter2",
        "token: |\n  hunter2\n  hunter2\n",
        'secret = """\nhunter2\n"""',
        "<password>hunter2</password>",
        "ENV API_TOKEN hunter2",
        "deploy --token hunter2",
        "curl -u me:hunter2 example.test",
        "send Bearer hunter2hunter2",
        "postgres://me:p@hunter2@db/app",
        "use sk-ant-hunter2-aaaa-bbbb-cccc here",
        "hunter2hunter2hunter2hunter2",
        "-----BEGIN RSA PRIVATE KEY-----\nhunter2\n",
    ],
)
def test_secrets_are_hidden(text):
    assert "hunter2" not in redact(text)
    assert "[redacted]" in redact(text)


@pytest.mark.parametrize(
    "text",
    [
        'authors = ["Team"]\nkeywords = ["cache"]',
        '"tokenizers": "^0.15"',
        '"tiktoken>=0.8",',
        "Basic configuration needs a token and a password.",
        "https://example.test/@scope/package",
        "class AbstractConnectionFactoryBuilder",
    ],
)
def test_ordinary_text_stays(text):
    assert redact(text) == text
