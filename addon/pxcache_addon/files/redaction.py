"""Hides secrets in a context pack. The rules err towards hiding, and take linear time."""

import fnmatch
import re

_HIDDEN = "[redacted]"
_SECRET_FILES = """
    .env .env.* *.env .envrc .netrc _netrc .npmrc .pypirc .pgpass .htpasswd .aws .docker .gnupg .kube .ssh kubeconfig
    id_rsa* id_dsa* id_ecdsa* id_ed25519* *.pem *.key *.p12 *.pfx *.ppk *.jks *.keystore *.kdbx *.tfvars *.tfstate*
    *credentials credentials.* secret secrets .secrets* secrets.* client_secret*.json service[-_]account*.json
"""
_SECRET_FILE = re.compile("|".join(map(fnmatch.translate, _SECRET_FILES.split())))

_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY.*?(?:-----END [A-Z ]{0,40}-----|\Z)", re.DOTALL)
_SECRET_NAME = (
    r"(?:secret|token|passw(?:or)?d|passphrase|credential|(?:api|access|private)[-_]?key|authorization"
    r"|[-_.](?:key|pass|pwd|auth))s?(?![a-z])(?:[-_][\w-]{1,40})?"
)
# Each pattern's first group is the label, which stays; the rest of the match is the value.
_LABELLED_VALUES = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""({_SECRET_NAME}["']?[ \t]*+(?:[:?+]?=>?|:)[ \t]*+)"""
        r"""(?:"{3}[^"]*+"*|'{3}[^']*+'*|"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|[|>][-+]?(?:\n[ \t].*)+|.+)""",
        rf"(<[\w.-]{{0,40}}{_SECRET_NAME}>)[^<\n]+",
        rf"((?:--|\b(?:ENV|ARG) \w{{0,40}}){_SECRET_NAME}[ \t]++)[^\s-]\S*",
        r"(\b(?:bearer|basic) )(?=[a-z]*+[\d=._+/-][\w=])[\w.+/=-]{8,}",
        r"(://)[^\s/]+(?=@)",
        r"((?<!\S)(?:-u|--user) )[^\s:]++:\S+",
    )
)
_VENDOR_TOKEN = re.compile(
    r"\b(?:[sr]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|npm_|pypi-|A[KS]IA|AIza|eyJ)[\w.-]{16,}"
)
_LONG_WORD = re.compile(r"[A-Za-z0-9+]{20,}=*")


def is_secret_file(name: str) -> bool:
    return _SECRET_FILE.match(name.lower()) is not None


def redact(text: str) -> str:
    """Hide private keys, values with a secret's name, credentials in URLs, and whatever looks like a token."""
    text = _PRIVATE_KEY.sub(_HIDDEN, text)
    for pattern in _LABELLED_VALUES:
        text = pattern.sub(rf"\1{_HIDDEN}", text)
    text = _VENDOR_TOKEN.sub(_HIDDEN, text)
    return _LONG_WORD.sub(lambda word: word[0] if word[0].isalpha() else _HIDDEN, text)
