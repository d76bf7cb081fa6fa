"""What the user of a coding agent can do about each cause of a miss.

The advice in the table of causes is for those who build their own requests. An agent's user has only its commands and
settings, and for some causes no remedy at all.
"""

from typing import NamedTuple

from pxcache_core.diagnostics.causes import ADVICE, Cause


class Advice(NamedTuple):
    text: str
    can_change: bool  # whether the user can avoid such misses


_TOOL_CAUSES = (Cause.TOOLS_ADDED, Cause.TOOLS_REMOVED, Cause.TOOLS_CHANGED, Cause.TOOLS_REORDERED)
_RENEWALS = "With an API key, pxcache renews the cache during pauses."

# The remedies that hold for every agent.
_REMEDIES = {
    **dict.fromkeys(_TOOL_CAUSES, "Set up MCP servers and plugins before a session, and leave them alone during it."),
    Cause.CLOCK: "The agent puts the date in its system prompt. `pxcache run` keeps that from breaking the cache.",
    Cause.SYSTEM: "Change instruction files, modes and the agent's version between sessions, not during one.",
    Cause.HEAD: "Change MCP servers, plugins and instruction files between sessions, not during one.",
    Cause.MODEL: "Each model has its own cache: choose one when a session starts, or compact before you switch.",
    Cause.SETTING: "Choose the effort and the speed when a session starts, and keep them.",
    Cause.EXPIRED: f"{_RENEWALS} Otherwise compact before a long break.",
    Cause.EARLY_EXPIRY: "The provider can drop an entry after a few idle minutes: compact before a break.",
    Cause.NO_BREAKPOINT: "Nothing asked the provider to cache. Check your gateway, or let `pxcache run` ask.",
}

# The remedies that name one agent's own commands and settings.
_AGENTS_REMEDIES = {
    "Claude Code": {
        **dict.fromkeys(
            _TOOL_CAUSES,
            "Let MCP servers connect before your first prompt, use /mcp and /plugin only between tasks, and leave "
            "ENABLE_TOOL_SEARCH on.",
        ),
        Cause.SYSTEM: "Update Claude Code and change its settings between tasks. /compact before you quit and resume.",
        Cause.MODEL: "Each model has its own cache: use /model when a session starts, or right after /compact.",
        Cause.SETTING: "Use /effort and /fast when a session starts, or right after /compact.",
        Cause.EXPIRED: f"/compact before a long break, or /clear after it. {_RENEWALS}",
        Cause.NO_BREAKPOINT: "Unset DISABLE_PROMPT_CACHING, and check that your gateway lets Claude cache.",
    },
    "Codex": {
        Cause.MODEL: "Each model has its own cache: use /model when a session starts, or right after /compact.",
        Cause.SETTING: "Choose the effort (/model), the speed and the permissions when a session starts.",
        Cause.EXPIRED: "/compact before a long break, or /new after it.",
    },
    "opencode": {
        Cause.MODEL: "Each model has its own cache: use /models when a session starts, and give Plan and Build one.",
        Cause.EXPIRED: f"/compact before a long break, or /new after it. {_RENEWALS}",
        Cause.HISTORY_EDITED: "If `compaction.prune` is on in opencode.json, it clears old results: switch it off.",
    },
    "pi": {
        **dict.fromkeys(_TOOL_CAUSES, "Load extensions before a session, and avoid /reload during it."),
        Cause.MODEL: "Each model has its own cache: use /model when a session starts, or right after /compact.",
        Cause.SETTING: "Choose the thinking level when a session starts, and keep it.",
        Cause.EXPIRED: "Set PI_CACHE_RETENTION=long, or /compact before a long break.",
    },
    "Gemini CLI": {
        Cause.MODEL: "Gemini CLI may pick another model for each prompt, and each has its own cache: name one with -m.",
        Cause.EXPIRED: "/compress before a long break, or /clear after it.",
        Cause.EARLY_EXPIRY: "The provider can drop an entry after a few idle minutes: /compress before a break.",
    },
}

# Why there is no remedy, for the causes whose usual advice supposes that the reader builds the requests.
_NO_REMEDY = {
    Cause.HISTORY_EDITED: "Nothing to do: the agent itself changed earlier turns.",
    Cause.HISTORY_COMPACTED: "Nothing to do: a summary is cached anew once, and makes later requests cheaper.",
    Cause.UNEXPLAINED: "The log shows no cause. Use `pxcache run`, which sees the requests and finds it.",
}


def advice_for(cause: Cause | str, agent: str) -> Advice:
    """Return the advice on a cause for the user of an agent. Any other name gets the advice that suits all agents."""
    cause = Cause(cause)
    remedy = _AGENTS_REMEDIES.get(agent, {}).get(cause) or _REMEDIES.get(cause)
    if remedy:
        return Advice(remedy, can_change=True)
    return Advice(_NO_REMEDY.get(cause, ADVICE[cause]), can_change=False)
