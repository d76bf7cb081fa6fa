"""Finds a model's URL, format and API key, for the commands that call a provider."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from urllib.parse import SplitResult, quote, urlsplit

from pxcache_core import formats
from pxcache_core.catalog.models import plain_id
from pxcache_core.formats.wire import Wire
from pxcache_core.prompt.bad_input import BadInput

WIRES: dict[str, Wire] = {
    each.name: each for each in (formats.ANTHROPIC, formats.CHAT, formats.RESPONSES, formats.GEMINI)
}

_PATHS = {
    "anthropic": ("/v1", "/messages"),
    "chat": ("/v1", "/chat/completions"),
    "responses": ("/v1", "/responses"),
    "gemini": ("/v1beta", "/models/{model}:generateContent"),
}
_ENDS_IN_VERSION = re.compile(r"/v\d\w*$")
_HEADER_SAFE = re.compile(r"[!-~]*")


@dataclass(frozen=True)
class Vendor:
    """A provider's public API."""

    models: str  # a pattern for the ids of its models
    url: str
    formats: tuple[str, ...]  # the wire formats that `url` takes, the usual one first
    key_variables: tuple[str, ...]
    url_variable: str = ""


_UNKNOWN_VENDOR = Vendor("", "", ("chat",), ())
_ROUTER = Vendor("", "https://openrouter.ai/api/v1", ("chat", "responses", "anthropic"), ("OPENROUTER_API_KEY",))
_VENDORS = (
    Vendor("claude*", "https://api.anthropic.com", ("anthropic", "chat"), ("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL"),
    Vendor("gpt-*", "https://api.openai.com/v1", ("responses", "chat"), ("OPENAI_API_KEY",), "OPENAI_BASE_URL"),
    Vendor(
        "gemini-*",
        "https://generativelanguage.googleapis.com",
        ("gemini",),
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "GOOGLE_GEMINI_BASE_URL",
    ),
    Vendor("deepseek-*", "https://api.deepseek.com", ("chat",), ("DEEPSEEK_API_KEY",)),
    Vendor("grok-*", "https://api.x.ai/v1", ("chat", "responses"), ("XAI_API_KEY",)),
    Vendor("kimi-*", "https://api.moonshot.ai/v1", ("chat",), ("MOONSHOT_API_KEY",)),
    Vendor("glm-*", "https://api.z.ai/api/paas/v4", ("chat",), ("ZAI_API_KEY",)),
    _ROUTER,
)


@dataclass(frozen=True)
class Endpoint:
    """Where a command sends its request, and the key that it sends."""

    wire: Wire
    origin: str
    path: str
    key: str = field(repr=False)

    @property
    def host(self) -> str:
        return urlsplit(self.origin).hostname or ""

    @property
    def headers(self) -> dict[str, str]:
        if self.wire is formats.ANTHROPIC:
            headers = {"anthropic-version": "2023-06-01", "x-api-key": self.key}
        elif self.wire is formats.GEMINI:
            headers = {"x-goog-api-key": self.key}
        else:
            headers = {"authorization": self.key and f"Bearer {self.key}"}
        return {name: value for name, value in headers.items() if value}


def usual_host(model: str) -> str:
    """Return the host of the model's vendor, or "" if it is unknown."""
    vendor = _vendor_of(model)
    return _host(vendor) if vendor else ""


def find_endpoint(
    model: str, environ: Mapping[str, str], *, wire_format: str = "", base_url: str = "", key_variable: str = ""
) -> Endpoint:
    """Return where to send a request. Raises BadInput, quoting neither the URL nor the key."""
    vendor = _vendor_of(model)
    if vendor and not base_url:
        base_url = environ.get(vendor.url_variable, "")
    if base_url:
        base = _split(base_url)
        # A gateway takes the vendor's key, but a slash in a name does not make a local server the router.
        assumed = None if vendor is _ROUTER else vendor
        vendor = next((known for known in _VENDORS if _host(known) == base.hostname), assumed)
    elif vendor is None:
        raise BadInput(f"no vendor is known for the model {model!r}; give --base-url")
    elif wire_format and wire_format not in vendor.formats:
        raise BadInput(f"no address is known for {model!r} in the {wire_format} format; give --base-url")
    else:
        base = _split(vendor.url)
    vendor = vendor or _UNKNOWN_VENDOR
    wire_format = wire_format or vendor.formats[0]
    variables = (key_variable,) if key_variable else vendor.key_variables
    # A server of the user's own may need no key.
    is_needed = bool(key_variable) or any(_host(known) == base.hostname for known in _VENDORS)
    key = _key(environ, variables, is_needed)
    return Endpoint(WIRES[wire_format], f"{base.scheme}://{base.netloc}", _path(base, wire_format, model), key)


def _vendor_of(model: str) -> Vendor | None:
    if "/" in model.removeprefix("models/"):
        return _ROUTER
    return next((vendor for vendor in _VENDORS if vendor.models and fnmatchcase(plain_id(model), vendor.models)), None)


def _host(vendor: Vendor) -> str:
    return urlsplit(vendor.url).hostname or ""


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url.strip().rstrip("/"))
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not _HEADER_SAFE.fullmatch(url.strip()):
        raise BadInput("the base URL must look like https://host/path")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise BadInput("the base URL must hold no user name, password or query; name the key with --key-env")
    return parts


def _path(base: SplitResult, wire_format: str, model: str) -> str:
    """Return the request path, adding the API version if the base URL lacks it."""
    version, rest = _PATHS[wire_format]
    has_version = _ENDS_IN_VERSION.search(base.path) or (base.path and wire_format in ("chat", "responses"))
    prefix = base.path if has_version else base.path + version
    return prefix + rest.format(model=quote(model.removeprefix("models/")))


def _key(environ: Mapping[str, str], variables: tuple[str, ...], is_needed: bool) -> str:
    for variable in variables:
        key = environ.get(variable, "").strip()
        if key:
            if not _HEADER_SAFE.fullmatch(key):
                raise BadInput("the API key holds a space or a character that no key has")
            return key
    if is_needed:
        # A user may have given the key itself where its variable's name belongs.
        names = (name if re.fullmatch(r"[A-Z][A-Z0-9_]*", name) else "the variable of --key-env" for name in variables)
        raise BadInput(f"no API key: set {' or '.join(names)}")
    return ""
