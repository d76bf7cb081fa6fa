"""The parts of a prompt that reports name: project instructions, the first message, and tagged blocks."""

import re
from collections.abc import Sequence
from hashlib import sha256
from itertools import takewhile

from pxcache_core.content import REMINDER
from pxcache_core.environment import ENVIRONMENT_TAGS
from pxcache_core.prompt import Block, Kind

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
_MOST_TAGS = 100


def opening(blocks: Sequence[Block]) -> list[Block]:
    return [block for block in takewhile(lambda block: block.turn == 0, blocks) if block.kind is not Kind.TOOL]


def instructions_hash(blocks: Sequence[Block]) -> str | None:
    for block in blocks:
        if any(name in block.text for name in _INSTRUCTION_FILES) and (start := _INSTRUCTIONS.search(block.text)):
            end = _INSTRUCTIONS_END.search(block.text, start.end())
            return sha256(block.text[start.start() : end.start() if end else None].encode()).hexdigest()
    return None


def first_message_hash(blocks: Sequence[Block]) -> str | None:
    """Of what the user typed, without what the client put around it."""
    texts = [block for block in blocks if block.kind is Kind.TEXT]
    typed = [
        block
        for block in texts
        if not block.text.lstrip().startswith((REMINDER, "<environment_context>", "<session_context>", "# AGENTS.md"))
    ]
    return (typed or texts)[0].digest.hex() if texts else None


def tagged_blocks(system: Sequence[Block]) -> dict[str, bytes]:
    """A digest of each outermost tagged block, by tag."""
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
    """These may change from turn to turn for all that pxcache knows, and it would not repair them."""
    return [tag for tag in tags if tag.lower() not in _KNOWN_TAGS]
