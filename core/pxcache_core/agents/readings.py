"""Tells which text of a system prompt is certainly a reading: of a clock, of a counter or of the environment.

A reading is known by its label and by the form of its value together. A date or an id alone proves nothing, since
a rule may hold one too.
"""

import re
from collections.abc import Iterator

from pxcache_core.agents.environment import DATE, ENVIRONMENT_TAGS, GIT_LINE, MONTH, TIME

_MOMENT_PART = rf"{DATE}(?:T{TIME})?|{MONTH} \d{{4}}\b|{TIME}|1\d{{9}}(?:\d{{3}}|\.\d{{1,9}})?\b"
_ZONE = (
    r"(?:UTC|GMT|[A-Z]{1,3}[SD]T|CET)\b(?:[+-][\d:]{1,5})?|[+-]\d\d:?\d\d"
    r"|\(?(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\)?"
)
_MOMENT = rf"(?-i:(?:{_MOMENT_PART})(?:,? (?:at )?(?:{_MOMENT_PART}|{_ZONE}|\d{{4}}\b)){{0,5}})"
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
    rf"{_SENTENCE_START}(?:(?:{_CLOCK}){_IS}(?P<moment>{_MOMENT})"
    rf"|(?:{_COUNTER}){_IS}(?P<count>\d[\d,]{{0,12}})(?= tokens left|\W{{0,3}}$|</)"
    rf"|(?:{_OWN_ID}){_IS}(?P<id>(?=[\w-]{{0,99}}\d)[\w-]{{1,100}}))",
    re.IGNORECASE,
)

_PATH = r"(?:[/~]|[A-Z]:[\\/]|\\\\)\S*(?<![.,;])(?: [^\s.,;]\S*(?<![.,;])){0,2}"
_NAME = r"[\w(][\w.()+#/-]*(?: [\w(#][\w.()+#/-]*){0,3}"
_FACTS = {  # label: value
    r"(?:primary |current )?working directory|workspace root(?: folder)?|home directory|directory|folder|cwd": _PATH,
    r"is (?:directory )?a git repo(?:sitory)?|platform|(?:default )?shell|arch(?:itecture)?|time ?zone|host(?:name)?"
    r"|(?:current |git |main )?branch(?: \([^()]{1,60}\))?|(?:git )?(?:commit|head)|modified|deleted|new file": r"\S+",
    r"os(?: version)?|operating system|ide|git user|model|(?:assistant )?knowledge cutoff": _NAME,
    r"you are powered by the model(?: named)?": rf"{_NAME}(?: The exact model ID is \S+)?",
}
_BULLET = r"\s*+(?:[-*] |\d\d?\. )?"
_FACT = re.compile(
    _BULLET
    + "<?(?:"
    + "|".join(rf"(?:{label})(?::|>| is|(?<=named)|(?<=the model)) ?(?:{value})" for label, value in _FACTS.items())
    + r")(?:</\w+>)?\s*",
    re.IGNORECASE,
)
_LIST_HEADING = re.compile(
    rf"{_BULLET}(?:additional working directories:|# .{{0,20}}(?:visible files|open tabs|current time))\s*",
    re.IGNORECASE,
)
_LIST_ENTRY = re.compile(rf"{_BULLET}(?:{_PATH}|\S*[./]\S*\w|{_MOMENT}(?: \([\w/, :+-]{{1,60}}\))?)\s*")
_TAGS = "|".join(ENVIRONMENT_TAGS)
_FRAME = re.compile(
    rf"\s*(?:</?(?:{_TAGS})>|#{{1,3}} Environment|You have been invoked[^.]*:|Here is[^.]* information[^.]*:)?\s*"
)
_TAG = re.compile(rf"</?(?:{_TAGS})>")
_LONGEST_FACT = 500


def without_readings(line: str) -> str:
    """Return `line` without the values of the clocks, counters and session ids that it labels as such."""
    return _READING.sub(lambda found: f"{line[found.start() : found.start(found.lastgroup or 0)]}<>", line)


def instructions_in(block: str) -> Iterator[str]:
    """Yield the lines of an environment or git block that are not certainly data, and so may be instructions."""
    is_git, in_list = block.lstrip().startswith(("gitStatus:", "<git_status>")), False
    for line in block.split("\n"):
        bare = _TAG.sub("", line)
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
    return bool(GIT_LINE.match(line.rstrip("\r"))) and not line.startswith(
        ("Current branch", "Main branch", "Git user")
    )
