"""The parts of a prompt that reports name, and those that tell one conversation from another."""

import re
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from itertools import takewhile

from pxcache_core.agents.content import REMINDER
from pxcache_core.agents.environment import ENVIRONMENT_TAGS, describe_environment, steady
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.layers import masked

_INSTRUCTION_FILES = ("CLAUDE.md", "AGENTS.md", "GEMINI.md")
_INSTRUCTIONS = re.compile(
    r"^(?:Contents of |Instructions from: |--- Context from: |# |<project_instructions )"
    r"[^\n]{0,500}?(?:CLAUDE|AGENTS|GEMINI)\.md",
    re.MULTILINE,
)
_INSTRUCTIONS_END = re.compile(
    r"</system-reminder>|</INSTRUCTIONS>|</project_instructions>|--- End of Context|\n<env>|\n# currentDate"
)
_TAG = re.compile(r"^<([A-Za-z][\w-]{0,40})>", re.MULTILINE)
_KNOWN_TAGS = {
    *ENVIRONMENT_TAGS,
    *("system-reminder", "example", "examples", "good-example", "bad-example", "types", "type", "directories"),
    *("available_skills", "available_subagents", "skill", "skills_instructions", "collaboration_mode"),
    *("instructions", "project_instructions", "user_instructions", "loaded_context"),
}
_MARKUP_NAME = re.compile(r"[a-z]{1,16}(?:[_-][a-z]{1,16}){0,2}")
_MOST_TAGS = 100
_MOST_REPORTED = 16
_SUMMARY = re.compile(
    r"continued from a previous conversation|summary of (?:the|our) (?:conversation|chat)|<state_snapshot>"
    r"|produced a summary of its thinking|conversation history before this point was compacted"
    r"|^What did we do so far\?$|^<conversation-checkpoint>",
    re.IGNORECASE,
)
_SUMMARY_CHARS = 600


def opening(blocks: Sequence[Block]) -> list[Block]:
    return [block for block in takewhile(lambda block: block.turn == 0, blocks) if block.kind is not Kind.TOOL]


def instructions_hash(blocks: Sequence[Block]) -> str | None:
    for block in blocks:
        if any(name in block.text for name in _INSTRUCTION_FILES) and (start := _INSTRUCTIONS.search(block.text)):
            end = _INSTRUCTIONS_END.search(block.text, start.end())
            return sha256(block.text[start.start() : end.start() if end else None].encode()).hexdigest()
    return None


def first_message_hash(blocks: Sequence[Block]) -> str | None:
    """Return the hash of the first text that the user typed, skipping what the client put around it."""
    texts = [block for block in blocks if block.kind is Kind.TEXT]
    typed = [
        block
        for block in texts
        if not block.text.lstrip().startswith((REMINDER, "<environment_context>", "<session_context>", "# AGENTS.md"))
    ]
    return (typed or texts)[0].digest.hex() if texts else None


def summary_hash(blocks: Sequence[Block]) -> bytes | None:
    """Return the digest of the message that stands for a compacted history, if there is one."""
    texts = (block for block in blocks if block.kind is Kind.TEXT)
    return next((block.digest for block in texts if _SUMMARY.search(block.text, 0, _SUMMARY_CHARS)), None)


def same_agent(tools: Sequence[str], system: str, other_tools: Sequence[str], other_system: str) -> bool:
    """Return whether two heads are mostly alike and name the same folder. Tools are given by name."""
    return (
        _mostly_same(tools, other_tools)
        and _mostly_same(steady(system).split(), steady(other_system).split())
        and describe_environment(system).folder == describe_environment(other_system).folder
    )


def _mostly_same(one: Sequence[str], other: Sequence[str]) -> bool:
    return 2 * (Counter(one) & Counter(other)).total() >= max(len(one), len(other))


def tagged_blocks(system: Sequence[Block]) -> dict[str, bytes]:
    """Return a digest of each outermost tagged block, by tag."""
    tags: dict[str, bytes] = {}
    for block in system:
        at = 0
        for _ in range(_MOST_TAGS):
            if not (tag := _TAG.search(block.text, at)):
                break
            end = block.text.find(f"</{tag[1]}>", tag.end())
            at = max(end, tag.end())
            if end >= 0:
                tags[tag[1]] = sha256(tags.get(tag[1], b"") + block.text[tag.end() : end].encode()).digest()[:8]
    return tags


def unknown_tags(tags: dict[str, bytes]) -> list[str]:
    """Return the tags that pxcache does not know. It would not repair a block of theirs that changed every turn."""
    return _reported([tag for tag in tags if tag.lower() not in _KNOWN_TAGS])


def changed_tags(before: dict[str, bytes], now: dict[str, bytes]) -> list[str]:
    return _reported([tag for tag, value in now.items() if before.get(tag, value) != value])


def _reported(tags: list[str]) -> list[str]:
    """Return the tags as they may be logged. One that is not plain markup may be a key or a name, and is masked."""
    named = (tag if tag.lower() in _KNOWN_TAGS or _MARKUP_NAME.fullmatch(tag) else masked(tag) for tag in tags)
    return list(named)[:_MOST_REPORTED]
