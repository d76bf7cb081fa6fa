"""Fit the weights of the token estimate to o200k_base: `python scripts/fit_tokens.py`.

It prints the table for `costs/tokens.py`, and the errors of that table and of the shipped one on held-out text.
The text comes from this project and from a Debian machine with Python, Node.js, C headers and translations.
Another machine gives slightly different weights.
"""

import base64
import gettext
import gzip
import json
import random
import subprocess
import sysconfig
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pxcache_core.costs.tokens import CHARACTER_CLASSES, WEIGHT_OF_A_TOKEN, class_pairs, count, estimate

PROJECT = Path(__file__).resolve().parents[1]
PYTHON = Path(sysconfig.get_path("stdlib"))
NODE = Path("/usr/lib/node_modules")

FILES_PER_KIND = 240
PIECES_PER_KIND = 400
PIECE_CHARS = (200, 600, 2000, 6000)
HELD_OUT_EVERY = 3
# A character is never more tokens than it has bytes.
MOST_TOKENS = np.repeat([1] * 11 + [2, 2, 3, 3, 4], 16)
LEAST_TOKENS = MOST_TOKENS / WEIGHT_OF_A_TOKEN  # so that no run of characters is free
# Pairs that the text hardly holds are drawn towards this share of the most.
PRIOR_SHARE = 0.5
PRIOR_STRENGTH = 2e-5
# Agents read far more of these kinds than of the others.
COMMON_KINDS = ("Python", "numbered code", "JavaScript", "prose", "logs", "compact JSON", "diffs", "paths")
COMMON_WEIGHT = 4

Numbers = NDArray[np.float64]
chance = random.Random(0)


def some(paths: Iterable[Path]) -> list[Path]:
    files = sorted(path for path in paths if path.is_file())
    return chance.sample(files, min(len(files), FILES_PER_KIND))


def read(paths: Iterable[Path]) -> list[str]:
    return [path.read_text(errors="replace") for path in some(paths)]


def unzipped(paths: Iterable[Path]) -> list[str]:
    return [gzip.decompress(path.read_bytes()).decode(errors="replace") for path in some(paths)]


def translations(*languages: str) -> Iterator[str]:
    catalogs = [path for name in languages for path in Path("/usr/share/locale", name).glob("*/[a-hj-z]*.mo")]
    for path in some(catalogs)[:60]:
        with path.open("rb") as file:
            yield "\n".join(vars(gettext.GNUTranslations(file))["_catalog"].values())


def numbered(text: str) -> str:
    width = chance.choice([0, 6])
    return "\n".join(f"{number:{width}}\t{line}" for number, line in enumerate(text.splitlines(), 1))


def diffs() -> list[str]:
    command = ["git", "log", "-n150", "--patch", "--format=%x00%H %s"]
    return subprocess.check_output(command, cwd=PROJECT, text=True, errors="replace").split("\0")


def with_emoji(text: str) -> str:
    emoji = [*map(chr, range(0x1F600, 0x1F640)), *"✅❌🚀🎉🔥👍📦🐛✨💡📝🔧"]
    return " ".join(word + "".join(chance.choices(emoji, k=chance.choice([0, 0, 0, 1, 2]))) for word in text.split(" "))


def tree(folder: Path) -> str:
    lines = [f"{'│   ' * chance.randrange(3)}├── {path.name}" for path in sorted(folder.iterdir())]
    return "\n".join(["─" * 60, *lines])


def generated(line: Callable[[], str]) -> list[str]:
    return ["\n".join(line() for _ in range(100)) for _ in range(30)]


def documents() -> dict[str, list[str]]:
    python = read([*PYTHON.glob("*.py"), *PYTHON.glob("[a-r]*/*.py")]) + read(PROJECT.glob("[act]*/**/*.py"))
    prose = read([*NODE.rglob("*.md"), *PROJECT.glob("docs/*.md"), *Path("/usr/share/common-licenses").iterdir()])
    packages = read(NODE.rglob("package.json"))
    folders = sorted({path.parent for path in some(NODE.rglob("*.js")) + some(Path("/usr/include").rglob("*.h"))})
    logs = unzipped(PROJECT.glob("tests/samples/output/*.gz")) + read(Path("/var/log").rglob("*.log"))
    records = read(PROJECT.glob("tests/samples/logs/**/*.jsonl"))
    return {
        "Python": python,
        "numbered code": [numbered(text[:20_000]) for text in python[::2] + read(NODE.rglob("*.js"))],
        "JavaScript": read(NODE.rglob("*.js")),
        "C": read(Path("/usr/include").rglob("*.h")),
        "prose": prose + read(Path("/usr/share/vim").glob("*/doc/usr_*.txt")),
        "logs": [log[start : start + 6000] for log in logs for start in range(0, min(len(log), 60_000), 6000)],
        "indented JSON": packages,
        "compact JSON": records + [json.dumps(json.loads(text), separators=(",", ":")) for text in packages],
        "diffs": diffs(),
        "paths": ["\n".join(map(str, sorted(folder.iterdir()))) for folder in folders],
        "trees": [tree(folder) for folder in folders],
        "base64": generated(lambda: base64.b64encode(chance.randbytes(57)).decode()),
        "hashes": generated(lambda: f"{chance.randbytes(20).hex()} {uuid.UUID(bytes=chance.randbytes(16))}"),
        "numbers": generated(lambda: ",".join(str(round(chance.lognormvariate(3, 3), digits)) for digits in range(6))),
        "European": list(translations("de", "fr", "es", "pl", "tr", "vi", "el")),
        "Cyrillic": list(translations("ru", "uk", "bg")),
        "Arabic to Thai": list(translations("ar", "he", "hi", "th")),
        "CJK": list(translations("zh_CN", "zh_TW", "ja", "ko")),
        "emoji": [with_emoji(text[:6000]) for text in prose[:60]],
    }


def pieces(texts: list[str]) -> list[str]:
    found = []
    for text in chance.choices([text for text in texts if len(text) >= PIECE_CHARS[0]], k=PIECES_PER_KIND):
        size = chance.choice(PIECE_CHARS)
        start = chance.randrange(max(len(text) - size, 1))
        found.append(text[start : start + size])
    return found


def pair_counts(texts: list[str]) -> Numbers:
    rows = [np.bincount(np.frombuffer(class_pairs(text), np.uint8), minlength=256) for text in texts]
    return np.array(rows, np.float64)


def exact_counts(texts: list[str]) -> Numbers:
    return np.array([count(text) for text in texts], np.float64)


def fit(training: dict[str, list[str]]) -> Numbers:
    """Return the tokens for each pair of classes that give the least squared relative error, within their bounds."""
    gram = PRIOR_STRENGTH * np.eye(256)
    target = PRIOR_STRENGTH * PRIOR_SHARE * MOST_TOKENS
    for kind, texts in training.items():
        shares = pair_counts(texts) / exact_counts(texts)[:, None]
        importance = 1 / len(texts)
        if kind in COMMON_KINDS:
            importance *= COMMON_WEIGHT
        gram += importance * shares.T @ shares
        target += importance * shares.sum(axis=0)
    weights = np.zeros(256)
    for _ in range(1500):  # coordinate descent
        for pair in range(256):
            best = weights[pair] + (target[pair] - gram[pair] @ weights) / gram[pair, pair]
            weights[pair] = min(max(best, LEAST_TOKENS[pair]), MOST_TOKENS[pair])
    return np.round(weights * WEIGHT_OF_A_TOKEN)


def errors(estimated: Numbers, exact: Numbers) -> str:
    median, high = np.percentile(abs(estimated / exact - 1), [50, 95])
    return f"{estimated.sum() / exact.sum() - 1:+7.1%} {median:7.1%} {high:7.1%}"


def main() -> None:
    training = {}
    held_out = {}
    for kind, texts in documents().items():
        training[kind] = pieces([text for at, text in enumerate(texts) if at % HELD_OUT_EVERY])
        held_out[kind] = pieces(texts[::HELD_OUT_EVERY])
    weights = fit(training)
    for row in weights.reshape(len(CHARACTER_CLASSES), -1):
        print(" ".join(f"{weight:3.0f}" for weight in row))
    print("\nErrors of the sum, the median and the 95th percentile; for this table, then for the shipped one")
    for kind, texts in held_out.items():
        exact = exact_counts(texts)
        fitted = pair_counts(texts) @ weights / WEIGHT_OF_A_TOKEN
        shipped = np.array([estimate(text) for text in texts], np.float64)
        print(f"{kind:15} {errors(fitted, exact)}  | {errors(shipped, exact)}")


if __name__ == "__main__":
    main()
