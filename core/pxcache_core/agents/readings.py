"""Tells which text of a system prompt is certainly a reading: of a clock, of a counter or of the environment.

A reading is known by its label and by the form of its value together. A date or an id alone proves nothing, since
a rule may hold one too.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import NamedTuple

from pxcache_core.agents.environment import (
    BULLET,
    DATE,
    ENVIRONMENT_TAG,
    GIT_LINE,
    MONTH,
    PATH,
    TIME,
    WORKING_DIRECTORY,
)

_UNIX_SECONDS = r"1\d{9}"
_DAY = rf"{DATE}|{MONTH} \d{{4}}\b"
_MOMENT_PART = rf"{DATE}(?:T{TIME})?|{MONTH} \d{{4}}\b|{TIME}|{_UNIX_SECONDS}(?:\d{{3}}|\.\d{{1,9}})?\b"
_ZONE = r"(?:UTC|GMT|[A-Z]{1,3}[SD]T|CET)\b(?:[+-][\d:]{1,5})?|[+-]\d\d:?\d\d"
_WEEKDAY = r"\(?(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\)?"
_MOMENT = rf"(?-i:(?:{_MOMENT_PART})(?:,? (?:at )?(?:{_MOMENT_PART}|{_ZONE}|{_WEEKDAY}|\d{{4}}\b)){{0,5}})"
_BARE_MOMENT = re.compile(rf"{BULLET}(?P<moment>{_MOMENT})")
_DATE_OR_TIME = r"(?:date(?: and | ?[&/] ?|[ _])?time|date|timestamp|time)"
_CLOCK = (
    rf"(?:the )?(?:(?:current|today['\u2019]s|local|system|server|utc)[ _]){{1,2}}{_DATE_OR_TIME}"
    rf"(?: \([\w /+-]{{1,30}}\))?"
    rf"|(?:the )?{_DATE_OR_TIME}(?: now)?|today|now|clock|it is(?: now| currently)?"
)
_COUNTER = (
    r"(?:current[ _])?(?:turn|step|iteration|request|message)(?:[ _](?:number|count|index))?"
    r"|total_tokens|tokens[ _](?:left|used|remaining)|remaining[ _]tokens"
)
_OWN_ID = r"(?:current[ _])?(?:session|request|conversation|trace|run|turn)[ _-]?(?:id|uuid)|nonce"
_IS = r"(?: is)?[*\"]{0,2}[:=>]?[*\"]{0,2} {0,3}[\"`]?"
_SENTENCE_START = r"(?:^[\s#*>\[<(\"-]{0,12}(?:\d\d?\. )?|(?<=[.|] ))"
_READING = re.compile(
    rf"{_SENTENCE_START}(?:(?P<clock>{_CLOCK}){_IS}(?P<moment>{_MOMENT})"
    rf"|(?P<counter>{_COUNTER}){_IS}(?P<count>\d[\d,]{{0,12}})(?= tokens left|\W{{0,3}}$|</)"
    rf"|(?:{_OWN_ID}){_IS}(?P<id>(?=[\w-]{{0,99}}\d)[\w-]{{1,100}}))",
    re.IGNORECASE,
)
_DIGIT = re.compile(r"\d")

_NAME = r"[\w(][\w.()+#/-]*(?: [\w(#][\w.()+#/-]*){0,3}"
_FACTS = {  # label: value
    rf"{WORKING_DIRECTORY}|home directory|directory|folder": PATH,
    r"is (?:directory )?a git repo(?:sitory)?|platform|(?:default )?shell|arch(?:itecture)?|time ?zone|host(?:name)?"
    r"|(?:current |git |main )?branch(?: \([^()]{1,60}\))?|(?:git )?(?:commit|head)|modified|deleted|new file": r"\S+",
    r"os(?: version)?|operating system|ide|git user|model|(?:assistant )?knowledge cutoff": _NAME,
    r"you are powered by the model(?: named)?": rf"{_NAME}(?: The exact model ID is \S+)?",
}
_FACT = re.compile(
    BULLET
    + "<?(?:"
    + "|".join(rf"(?:{label})(?::|>| is|(?<=named)|(?<=the model)) ?(?:{value})" for label, value in _FACTS.items())
    + r")(?:</\w+>)?\s*",
    re.IGNORECASE,
)
_LIST_HEADING = re.compile(
    rf"{BULLET}(?:additional working directories:|# .{{0,20}}(?:visible files|open tabs|current time))\s*",
    re.IGNORECASE,
)
_LIST_ENTRY = re.compile(rf"{BULLET}(?:{PATH}|\S*[./]\S*\w|{_MOMENT}(?: \([\w/, :+-]{{1,60}}\))?)\s*")
_FRAME = re.compile(
    rf"\s*(?:{ENVIRONMENT_TAG.pattern}|#{{1,3}} Environment"
    r"|You have been invoked[^.]*:|Here is[^.]* information[^.]*:)?\s*"
)
_LONGEST_FACT = 500

_UNCERTAIN_CLOCK = re.compile(rf"(?:the )?{_DATE_OR_TIME}")
_DATE_ORDERS = ("%Y %m %d", "%m %d %Y", "%d %m %Y", "%b %d %Y", "%d %b %Y", "%b %Y")
_MOST_DAYS = 31  # by which a clock advances between two requests
_MOST_STEPS = 100  # by which a counter does; a number below this is also too small to be an id


class Reading(NamedTuple):
    """The value of a clock or a counter, and its label in lower case."""

    label: str
    value: str
    is_clock: bool

    def may_follow(self, earlier: "Reading") -> bool:
        """Return whether both may be readings of one clock or counter.

        Some labels fit other values too: `Date:` may be a birthday, and `Request:` the number of a ticket.
        """
        if self.label != earlier.label:
            return False
        if self.value == earlier.value:
            return True
        if self.is_clock:
            return not _UNCERTAIN_CLOCK.fullmatch(self.label) or _is_soon_after(self.value, earlier.value)
        before = int(earlier.value.replace(",", ""))
        step = int(self.value.replace(",", "")) - before
        return "tokens" in self.label or before < _MOST_STEPS or abs(step) <= _MOST_STEPS


def _is_soon_after(moment: str, earlier: str) -> bool:
    """Return whether a clock may have gone from one moment to the other. Any time of day may follow any other."""
    before = _days(earlier)
    return not before or any(0 <= (day - start).days <= _MOST_DAYS for start in before for day in _days(moment))


def _days(moment: str) -> list[date]:
    """Return each day that a moment may mean: two for `1/2/2026`, and none for a time alone."""
    seconds = re.match(_UNIX_SECONDS, moment)
    if seconds:
        return [datetime.fromtimestamp(int(seconds[0]), UTC).date()]
    found = re.search(_DAY, moment)
    if not found:
        return []
    parts = re.findall(rf"\d+|{MONTH}", found[0])
    plain = " ".join(part if part.isdigit() else part[:3] for part in parts)
    days = []
    for order in _DATE_ORDERS:
        with suppress(ValueError):
            days.append(datetime.strptime(plain, order).date())
    return days


def readings_in(line: str) -> Iterator[Reading]:
    """Yield the clocks and counters that `line` labels as such."""
    for found in _READING.finditer(line):
        if found["clock"]:
            yield Reading(found["clock"].lower(), found["moment"], is_clock=True)
        elif found["counter"]:
            yield Reading(found["counter"].lower(), found["count"], is_clock=False)


def zones_in(line: str) -> list[str]:
    """Return the time zones of the clocks in `line`, and of a moment with which it begins."""
    moments = [reading.value for reading in readings_in(line) if reading.is_clock]
    bare = _BARE_MOMENT.match(line)
    if bare:
        moments.append(bare["moment"])
    return [zone for moment in moments for zone in re.findall(_ZONE, moment)]


def after_moment(line: str) -> str:
    """Return `line` without a moment with which it begins, as the line under a heading `Current Time` does."""
    bare = _BARE_MOMENT.match(line)
    if bare:
        return line[bare.end() :]
    return line


def without_readings(line: str) -> str:
    """Return `line` without the values of the clocks, counters and session ids that it labels as such."""
    if not _DIGIT.search(line):  # each of them holds one, and most lines do not
        return line
    return _READING.sub(lambda found: f"{line[found.start() : found.start(found.lastgroup or 0)]}<>", line)


def instructions_in(block: str) -> Iterator[str]:
    """Yield the lines of an environment or git block that are not certainly data, and so may be instructions."""
    is_git = block.lstrip().startswith(("gitStatus:", "<git_status>"))
    in_list = False
    for line in block.split("\n"):
        bare = ENVIRONMENT_TAG.sub("", line)
        if len(line) > _LONGEST_FACT:
            yield line
            continue
        in_list = bool(_LIST_HEADING.fullmatch(bare) or (in_list and _LIST_ENTRY.fullmatch(bare)))
        if not (in_list or _is_fact(bare) or _FRAME.fullmatch(line) or (is_git and _is_git_status(bare))):
            yield line


def _is_fact(line: str) -> bool:
    reading = _READING.match(line)
    is_reading = reading and re.fullmatch(r"\W*(?:</\w+>\s*)?", line[reading.end() :])
    return bool(is_reading or _FACT.fullmatch(line))


def _is_git_status(line: str) -> bool:
    """Return whether `line` is a changed file, a commit or a heading. A labelled line must pass as a fact."""
    is_labelled = line.startswith(("Current branch", "Main branch", "Git user"))
    return not is_labelled and bool(GIT_LINE.match(line.rstrip("\r")))
