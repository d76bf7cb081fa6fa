"""The conversation of the tests through a proxy: an agent that reads a file twice, which every profile shortens."""

from tests.fakes.work import START, log, numbered, read, run, source

CACHEABLE = START.user(log("failure", 250))  # longer than any model's minimum


def text_of(path):
    return numbered(source(path, 100))


def first_read(talk=START, path="a.py"):
    return run(read(talk, path, source(path, 100)), f"git log {path}", "nothing yet")


def reread(talk=START, path="a.py"):
    return read(first_read(talk, path), path, source(path, 100))


def is_pointer(result):
    return "pxcache" in result and len(result) < 1000


def extends(later, earlier):
    """Of two requests as the provider saw them, cache markers aside."""
    return later.blocks[: len(earlier.blocks)] == earlier.blocks


def short_lived(folder):
    """A state folder whose model table says that two models' caches last two seconds, and one is dear to read."""
    folder.mkdir(exist_ok=True)
    (folder / "models.toml").write_text(
        '[models."claude-fable-5"]\ncache = { lifetime = "2s", write = { 2s = 1.25 } }\n'
        '[models."claude-mythos-5"]\ncache = { lifetime = "2s", write = { 2s = 1.25 }, read = 0.5 }\n'
    )
    return folder
