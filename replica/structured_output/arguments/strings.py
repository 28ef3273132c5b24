"""A schema's constraints on a string, as regular expressions for its bare text."""

import re

from replica.structured_output.arguments.branches import Branch
from replica.structured_output.lark import ANY_TEXT, one_of, string

_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|.", re.DOTALL)
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"([1-9]\d{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_HOUR = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR}:[0-5]\d(\.\d+)?(Z|[+-]{_HOUR})"
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_BYTE, _HEX = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_GROUPS = f"({_GROUP}(:{_GROUP}){{0,2}})?"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_PATH = r"([\w.~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*"
# Each matches the usual forms of its format, and nothing that is not of it.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK}|\d+W)",
    "email": rf"[\w+-]+(\.[\w+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|{_GROUPS}::{_GROUPS}",
    "uri": rf"[a-z][a-z\d+.-]*:(//[\w.-]*(:\d+)?([/?]{_PATH})?|\w{_PATH})(#{_PATH})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


def constraints(branch: Branch) -> list[str]:
    """Expressions that a string of this branch must all match."""
    found = [*map(matching, branch.each("pattern"))]
    found += (_regex(_FORMATS[name]) for name in branch.each("format"))
    fewest, most = max(branch.each("minLength"), default=0), branch.each("maxLength")
    if fewest or most:
        found.append(f"/(?s:.){{{int(fewest)},{int(min(most)) if most else ''}}}/")
    if (values := branch.values) is not None:
        found.append(one_of([string(value) for value in values if isinstance(value, str)]))
    return found


def without(tag: str) -> str:
    return f"{ANY_TEXT} & ~({ANY_TEXT} {string(tag)} {ANY_TEXT})"


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"  # \d and \w are ASCII, as in its JSON


def matching(pattern: str) -> str:
    """A schema's pattern matches anywhere, and a lexeme's must match all of the text."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    whole = (
        "(?s:.*)" * ("^" not in tokens) + f"(?:{''.join(tokens)})" + "(?s:.*)" * ("$" not in tokens)
        for tokens in branches
    )
    return _regex("|".join(whole))
