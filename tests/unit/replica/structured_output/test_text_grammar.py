"""A custom tool's grammar accepts what llguidance accepts of it as it was given."""

import json
import re
from itertools import product

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from replica.errors import RequestError
from replica.structured_output.text_grammar import embed
from replica.text.messages import TextGrammar

BYTES = LLTokenizer("byte")
END = "\n</arg>"
EDITS = r"""
// Its lines end where a JSON escape begins.
start: "== edits" LF edit+ "== end" LF?
?edit: create | "== drop " PATH LF -> drop
create: "== new " PATH LF ("+" /(.*)/ LF)+
PATH: /(.+)/

%import common.LF
"""
LISTS = """
start: value
value: "[" [value ("," value)*] "]"
     | ESCAPED_STRING | INT | "nil"i
%import common (ESCAPED_STRING, WS)
%import common.SIGNED_NUMBER -> INT
%ignore WS
%ignore /#[^\\n]*/
"""
EXAMPLES = [
    (EDITS, '== edits\n== new a\\b "c"\n+\tsay("é🦩\\n")\x01\n+\n== drop d\n== end\n'),
    (LISTS, '[ "a\\"b",\n\t"", [NiL, -1.5e3]  # "note"\n, 2\n]'),
    ('start: (TEXT | "(" start ")")*\nTEXT: /[^()]+/', 'a "b"\n(c\\(d))\n'),
    ('start: "\\""~2..5 item{2} "a".."c"{,2}\nitem: "\\\\" | /\\n\\t?/', '"""\\\n\tab'),
    ('start: LINE ("\\n" LINE)*\nLINE: /[a-z]*/', "a\n\nb"),
    ('start: "(" LINES\nLINES: WORD ("\\n+" WORD)*\n%import common.WORD', "(a\n+b"),
    ("start: SOURCE\nSOURCE: /[\\s\\S]+/", 'x = "</arg"\n<\n'),
]


def matcher(lark):
    made = LLMatcher(BYTES, lark, log_level=0)
    assert not made.get_error()
    return made


def accepts(start, text):
    state, tokens = start.deep_copy(), list(text.encode())
    return state.try_consume_tokens(tokens) == len(tokens) and state.is_accepting()


def embedded(definition, syntax="lark"):
    """For each way to write an input, whether a text is accepted between others."""

    def way(before, write, after, *how):
        body = embed(TextGrammar(syntax, definition), "edit", *how)
        start = matcher(f'start: "{before}" r0 {json.dumps(after)}\nr0: {body}\nT0: "other"')
        return lambda text: accepts(start, before + write(text) + after)

    return [
        way("", str, "", False),
        way("<arg>", lambda text: text + END, "</call>", False, END),
        way("{", lambda text: json.dumps(text, ensure_ascii=False)[1:-1], '"}', True),
    ]


@pytest.mark.parametrize(("definition", "example"), EXAMPLES)
def test_examples_and_changes_of_them(definition, example):
    reference, ways = matcher(definition), embedded(definition)
    assert accepts(reference, example)

    @settings(max_examples=40, deadline=None, derandomize=True)
    @given(
        st.integers(0, len(example)), st.integers(0, 2), st.text('"\\\n\t +n[],aé\x00', max_size=2)
    )
    def check(place, removed, added):
        text = example[:place] + added + example[place + removed :]
        assume(place < len(example) or "%ignore" not in definition)  # ours may also end in a gap
        assert [way(text) for way in ways] == [accepts(reference, text)] * 3, text

    check()


def expressions(*atoms):
    return st.recursive(
        st.sampled_from(atoms),
        lambda inner: (
            st.builds("({} {})".format, inner, inner)
            | st.builds("({}|{})".format, inner, inner)
            | st.builds(
                "({}){}".format, inner, st.sampled_from(["?", "*", "+", "{2}", "{1,3}", "{0,4}"])
            )
        ),
        max_leaves=5,
    )


TERMINALS = '"n"', r'"\n"', r'"\\"', r'"\"n"', "/./", r"/[^n]/", r"/\s*/", r"/[n\\]+/"
SHORT = ["".join(text) for size in range(4) for text in product('n\n\\"', repeat=size)]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(expressions(*TERMINALS, "WORD", '("n" start "\\"")?'), expressions(*TERMINALS))
def test_any_grammar_on_all_short_texts(rule, terminal):
    definition = f"start: {rule}\nWORD: {terminal}"
    reference, (raw, _, escaped) = matcher(definition), embedded(definition)
    for text in SHORT:
        assert raw(text) == escaped(text) == accepts(reference, text), text


@pytest.mark.parametrize(
    "pattern",
    [
        r"^\w+$",
        r"n(\nn)?",
        r'(?i)N[^"]{0,1}',
        r"(?s:.)\\?|\x22.*?",
        r"(?x) n+ [\n\\]  # a comment",
        r'(?P<a>[]"/n]){2,}|/',
    ],
)
def test_a_regular_expression_matches_what_python_matches(pattern):
    ways = embedded(pattern, "regex")
    for text in [*SHORT, "/", "é"]:
        assert [way(text) for way in ways] == [bool(re.fullmatch(pattern, text))] * 3, text


def test_an_input_ends_at_its_first_closing_tag():
    assert not embedded(r"[\s\S]*", "regex")[1](f"a{END}b")


def test_padding_before_a_closing_token_may_also_be_in_the_input():
    body = embed(TextGrammar("regex", r"[\s\S]+"), "edit", False, "\n")
    state = matcher(f"start: input <[200]>\ninput: {body}")
    assert state.consume_tokens([*b"a\nb\n", 200])
    assert state.is_accepting()


def test_a_long_fixed_text_is_not_spelled_out_in_one_step():
    body = embed(TextGrammar("regex", "a{1000}"), "edit", False)
    assert matcher(f'start: "b" input\ninput: {body}').compute_ff_tokens() == []


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("lark", 'start: "a"\n}\nother: %lark {\nstart: "b"', "line 2"),
        ("lark", "start: <|im_end|>", "line 1"),
        ("lark", "start: <[2]>", "line 1"),
        ("lark", "start: @other", "line 1"),
        ("lark", "start: %json {}", "line 1"),
        ("lark", '%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "line 1"),
        ("lark", 'start[stop="a"]: /.*/', "line 1"),
        ("lark", "start: TEXT", "TEXT is not defined"),
        ("lark", "", "start is not defined"),
        ("lark", 'start: "a"\nstart: "b"', "twice"),
        ("lark", 'start: "a" start', "no text matches"),
        ("lark", 'start: A\nA: "a" A?', "recursive"),
        ("lark", 'start: ("a"', "not closed"),
        ("lark", 'start: "\\ud800"', "bad escape"),
        ("lark", "%import common.NONE\nstart: NONE", "common.NONE"),
        ("regex", r"(?-u:\xff)", "not supported"),
        ("regex", "(?=a)a", "not supported"),
        ("regex", r"(a)\1", "not supported"),
        ("regex", "a^b", "only at an end"),
        ("regex", "[z-a]", "not valid"),
        ("regex", "a\\", "not valid"),
        ("regex", "a)", "never opened"),
    ],
)
def test_a_refusal_names_the_tool_and_the_cause(syntax, definition, cause):
    with pytest.raises(RequestError, match=f"the tool edit is not supported: .*{cause}"):
        embed(TextGrammar(syntax, definition), "edit", True)
