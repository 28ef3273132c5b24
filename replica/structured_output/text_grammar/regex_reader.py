"""Reads a regular expression in the syntax of Rust's `regex` crate, which is llguidance's."""

import re

from replica.structured_output.text_grammar.rules import (
    COUNT,
    OPERATORS,
    CharClass,
    GrammarError,
    Rule,
    RuleBuilder,
)

_ESCAPE = r"\\(?:[pPxuU]\{[\w =:!&.-]{1,64}\}|[pP]\w|x\w{2}|u\w{4}|U\w{8}|.)"
_TOKEN = re.compile(
    rf"""(?P<repeat>[?*+]|\{{\ *(?P<least>{COUNT})\ *(?P<comma>,\ *(?P<most>{COUNT})?\ *)?\}})\??
    | \(\?(?P<on>[imsuxU]*)(?:-(?P<off>[imsxU]+))?(?P<scope>[:)])
    | (?P<group>\(\?P?<\w{{1,64}}>|\((?!\?))
    | (?P<unsupported>\(\?.{{0,2}}|\\[bB<>1-9]|\{{)
    | {_ESCAPE} | .""",
    re.VERBOSE | re.DOTALL,
)
_IN_CLASS = re.compile(r"\[\^?\]?|\\.|.", re.DOTALL)
_COMMENT = re.compile(r".*")


def read_regex(pattern: str, flags: str, rules: list[Rule]) -> int:
    """Add to `rules`, and return the number of the one that matches the whole pattern."""
    builder, scopes, position = RuleBuilder(rules), [set(flags)], 0
    while token := _TOKEN.match(pattern, position):
        text, position, active = token[0], token.end(), scopes[-1]
        if token["unsupported"]:
            raise GrammarError(f"{text!r} is not supported in a regular expression")
        elif token["repeat"]:
            builder.repeat(*OPERATORS.get(token["repeat"]) or _counts(token))
        elif token["scope"] == ")":
            scopes[-1] = _with_flags(active, token)
        elif token["scope"] or token["group"]:
            builder.open_group()
            scopes.append(_with_flags(active, token))
        elif text == ")":
            builder.close_group()
            scopes.pop()
        elif text == "|":
            builder.next_alternative()
        elif text in ("^", r"\A", "$", r"\z", r"\Z"):
            at_end = pattern[position : position + 1] in ("", "|")
            if builder.depth or not (builder.at_start if text in ("^", r"\A") else at_end):
                raise GrammarError(f"{text} is supported only at an end of a regular expression")
        elif "x" in active and (text.isspace() or text == "#"):
            if text == "#" and (comment := _COMMENT.match(pattern, position)):
                position = comment.end()
        elif text == "[":
            position = _class_end(pattern, token.start())
            builder.add(CharClass(pattern[token.start() : position], "i" in active))
        elif text == ".":
            builder.add(CharClass(r"[\s\S]" if "s" in active else r"[^\n]"))
        elif text[0] == "\\":
            builder.add(CharClass(f"[{text}]", "i" in active))
        else:
            builder.add(CharClass.between(text, text, True) if "i" in active else text)
    return builder.finish()


def _counts(token: re.Match[str]) -> tuple[int, int | None]:
    most = token["most"] if token["comma"] else token["least"]
    return int(token["least"]), int(most) if most else None


def _with_flags(active: set[str], token: re.Match[str]) -> set[str]:
    return active.union(token["on"] or "").difference(token["off"] or "")


def _class_end(pattern: str, start: int) -> int:
    """Classes nest, and a `]` that comes first in one is a member."""
    depth = 0
    for member in _IN_CLASS.finditer(pattern, start):
        depth += member[0].startswith("[") - (member[0] == "]")
        if not depth:
            return member.end()
    raise GrammarError("a character class is not closed")
