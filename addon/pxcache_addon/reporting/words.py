"""The plain words that the terminal and the pages show in place of the code's own terms.

JSON keys, stored values and option names keep the code's terms.
"""

from collections.abc import Iterable, Sequence

from pxcache_addon.reporting.cause_names import PLAIN_CAUSES
from pxcache_core.diagnostics.causes import Cause
from pxcache_core.store import records

SHORTENED = "old turns shortened"  # an epoch
SHORTENING = "shortening"  # an epoch, where a noun is needed
NOT_CACHED = "not cached"  # fresh tokens
WITHOUT_PXCACHE = "without pxcache"  # the direct bill
PERCENT_SAVED = "% saved"
CONFIRMED = "confirmed by the provider's counts"  # a measured figure
PREFIX_HASHES = "prefix hashes"  # signatures
PREFIX_HASHES_EXPLAINED = (
    "A prefix hash is a short code for a request from its start up to some point. Where two requests have the same "
    "hash, they are the same up to there, and the provider can read that part from its cache."
)
RANGE_EXPLAINED = (
    "A saving's lower figure allows for the extra steps that agents took in published runs when text was left out. "
    "The higher one supposes that the agent works as it did."
)

PROFILE_SENTENCES = {
    "observe": "Only explains cache misses and changes nothing new, so it gives up nothing and saves nothing.",
    "lossless": (
        "Sends repeated text once and keeps the cache warm, and gives up nothing: "
        "every line and all thinking still reach the model."
    ),
    "balanced": (
        "Sends repeated text once, keeps the cache warm, shortens long logs and sums up finished tasks, "
        "so the model must ask to see that text again, "
        "and the newer Claude models lose their earlier thinking in long conversations."
    ),
    "max": (
        "Shortens logs and finished tasks as balanced does, and also cuts any long result and sends much text as "
        "images, so the model may misread that text, must ask for what was left out, old errors included, "
        "and can lose its earlier thinking."
    ),
}

STEP_PHRASES = {
    records.APPEND_CHANGES: "changed tools or rules told at the end",
    records.BREAKPOINTS: "cache marker added",
    records.BUDGET: "long result cut",
    records.COLLAPSE: "old turns sent as images",
    records.COMPACT_INPUT: "old edits shortened",
    records.CONTEXT_EDITING: "provider asked to clear old results",
    records.CONTEXT_PACK: "workspace summary added",
    records.DROP_THINKING: "earlier thinking left out",
    records.FOLD: "finished tasks summed up",
    records.GUTTERS: "spaces before line numbers removed",
    records.IMAGE: "text sent as images",
    records.LOGS: "routine log lines left out",
    records.LONG_LIFETIME: "cache kept for longer",
    records.MASK: "old results replaced by notes",
    records.MOVE_ENVIRONMENT: "environment moved out of the system prompt",
    records.OMIT_TOOLS: "chosen tools left out",
    records.RECALL: "hidden text given back",
    records.REPAIR: "tools and system prompt kept as first sent",
    records.REPEATS: "repeated text sent once",
    records.RESTORE: "file sent again in full",
    records.TURN_META: "repeated turn details sent once",
    "protect": "kept whole",
    "rereads": "sent whole when asked for again",
}


def step_phrase(step: str) -> str:
    """Return what a step did. A step without a phrase, such as one from a newer release, is shown by its name."""
    return STEP_PHRASES.get(step, step.replace("_", " "))


def step_phrases(steps: Iterable[str]) -> str:
    """Return what some steps did, with commas between."""
    return ", ".join(map(step_phrase, steps))


def cause_phrase(cause: str) -> str:
    """Return the name under which the cause of a miss is shown."""
    if cause == Cause.EPOCH:
        return SHORTENED
    return PLAIN_CAUSES.get(cause, str(cause))


def listed(names: Sequence[str]) -> str:
    """Join names as in "a, b and c"."""
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def amount_range(least: str, most: str) -> str:
    """Join two formatted amounts as in "$1.00 to $2.00", or return one if they read the same."""
    if least == most:
        return most
    return f"{least} to {most}"
