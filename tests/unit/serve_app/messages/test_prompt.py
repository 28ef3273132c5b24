"""The prompt of a Messages body, against what transformers makes of the same conversation."""

import copy
from unittest.mock import patch

import pytest
import transformers

from replica.model_config.spec import resolve
from replica.settings import Settings
from serve_app.api.cache_hints import CacheMark
from serve_app.api.messages.request import MessagesBody, count_tokens
from serve_app.api.renderer import Renderer
from tests.support.templates import save_family

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "read", "description": "Reads.", "input_schema": SCHEMA}
LATER = READ | {"name": "fetch", "description": "Fetches.", "defer_loading": True}
FUNCTIONS = [
    {
        "type": "function",
        "function": {"name": "read", "description": "Reads.", "parameters": SCHEMA},
    }
]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("qwen3"), "qwen3")


@pytest.fixture(scope="module")
def renderer(folder):
    return Renderer(resolve(Settings(model=str(folder), load_format="dummy")))


@pytest.fixture(scope="module")
def prompt(renderer):
    def render(*messages, **fields):
        content = {"messages": list(messages), "max_tokens": 5, **fields}
        (rendered,) = MessagesBody.parse(content).render(renderer)
        assert count_tokens(renderer, content) == {"input_tokens": len(rendered.request.prompt)}
        return renderer.tokenizer.hf_tokenizer.decode(rendered.request.prompt)

    return render


@pytest.fixture(scope="module")
def reference(folder):
    apply = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template
    return lambda *messages, **more: apply(
        list(messages), tokenize=False, **{"add_generation_prompt": True} | more
    )


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def call(call_id, **arguments):
    return {"type": "tool_use", "id": call_id, "name": "read", "input": arguments}


def result(call_id, content, **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


def loop(*blocks):
    return turn("user", "Go."), turn("assistant", [call("a")]), turn("user", list(blocks))


def test_an_agents_conversation(prompt, reference):
    thought = {"type": "thinking", "thinking": "Both.", "signature": "Zm9yZWlnbg=="}
    hidden = {"type": "redacted_thinking", "data": "x"}
    calls = [{"function": {"name": "read", "arguments": {"path": path}}} for path in "éb"]
    assert prompt(
        turn("user", [text("Read "), text("them.")]),
        turn("system", [text("It is ", **MARK), text("Monday.")]),
        turn("assistant", [hidden, thought, text("I "), call("1", path="é")]),
        turn("assistant", [text("will."), call("2", path="b")]),
        turn("user", [result("2", "gone", is_error=True), result("1", [text("one")])]),
        system=[text("x-anthropic-billing-header: v=1;"), text("Be "), text("brief.", **MARK)],
        tools=[READ, {"type": "web_search_20250305", "name": "web_search"}, LATER],
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    ) == reference(
        turn("system", "Be brief."),
        turn("user", "Read them."),
        turn("system", "It is Monday."),
        turn("assistant", "I will.", reasoning_content="Both.", tool_calls=calls),
        turn("tool", "one"),
        turn("tool", "Error: gone"),
        tools=FUNCTIONS,
    )


def test_the_billing_header_goes_from_a_string_too(prompt, reference):
    question = turn("user", "a")
    assert prompt(question, system="x-anthropic-billing-header: v=1;") == reference(question)
    joined = prompt(question, system="x-anthropic-billing-header: v=1;\n\nBe brief.")
    assert joined == reference(turn("system", "Be brief."), question)


def test_a_last_turn_of_the_assistant_is_continued(prompt, reference):
    messages = turn("user", "a"), turn("assistant", "It is")
    assert prompt(*messages) == reference(
        *messages, continue_final_message=True, add_generation_prompt=False
    )
    assert prompt(messages[0], turn("assistant", [])) == reference(messages[0])


def test_a_system_message_is_cleared_only_by_a_later_user(prompt):
    messages = turn("user", "a"), turn("system", "Just now.", clear_at="next_user_message")
    assert "Just now." in prompt(*messages)
    assert "Just now." not in prompt(*messages, turn("assistant", "b"), turn("user", "c"))


@pytest.mark.parametrize(
    ("fields", "effort", "variables"),
    [
        ({}, None, None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "none", None),
        ({"thinking": {"type": "between_tools"}}, "none", None),
        ({"thinking": {"type": "enabled", "budget_tokens": 1}}, "auto", None),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low", None),
        ({"messages": [turn("user", "a", output_config={"effort": "max"})]}, "max", None),
    ],
)
def test_thinking_and_effort(renderer, fields, effort, variables):
    content = {"messages": [turn("user", "a")], "max_tokens": 5} | fields
    chat = MessagesBody.parse(content).render(renderer)[0].origin.chat
    assert (chat.reasoning_effort, chat.chat_template_kwargs) == (effort, variables)


def test_what_a_tool_sends_is_text_or_a_note(prompt):
    plain = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Plain."}}
    found = {"type": "search_result", "title": "T", "source": "S", "content": [text("Found.")]}
    tabs = {"type": "browser_state", "tabs": ["Open."]}
    rendered = prompt(*loop(result("a", [IMAGE, plain, found, tabs]), PDF))
    for part in "[Image left out", "[File left out", "Notes", "Plain.", "Found.", "Open.":
        assert part in rendered
    assert "AAAA" not in rendered
    assert "Plain." in prompt(turn("user", [plain]))


def test_a_deferred_tool_is_described_once_where_it_is_loaded(prompt):
    named = {"type": "tool_reference", "tool_name": "fetch"}
    added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "fetch"}}
    first = prompt(turn("user", "Go."), tools=[READ])
    forced = {"tools": [LATER, READ], "tool_choice": {"type": "tool", "name": "fetch"}}
    for messages in (
        loop(result("a", [named, named])),
        (turn("user", "Go."), turn("system", [added])),
    ):
        rendered = prompt(*messages, **forced)
        assert rendered.startswith(first.removesuffix("assistant\n"))
        assert rendered.count("Fetches.") == 1


def test_deferred_tools_are_listed_if_only_a_server_could_find_them(prompt):
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert "Fetches." in prompt(turn("user", "a"), tools=[search, LATER])


def test_marks_name_their_messages_and_leave_the_prompt_alone(renderer, prompt):
    hour = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    tabs = {"type": "browser_state", "tabs": []}
    messages = loop(result("a", [text("b"), tabs]), text("c"))
    marked = copy.deepcopy(messages)
    marked[2]["content"][0]["content"][1] |= MARK
    fields = {"system": [text("s", **hour)], "tools": [READ | hour]} | MARK
    with patch.object(renderer, "chat", wraps=renderer.chat) as chat:
        assert prompt(*marked, **fields) == prompt(*messages, system="s", tools=[READ])
    assert [asked.args[2] for asked in chat.call_args_list] == [
        [CacheMark("tools", 3600), CacheMark(0, 3600), CacheMark(3, 300), CacheMark("all", 300)],
        [],
    ]


def test_nulls_are_fields_left_out(prompt):
    inner = dict.fromkeys(("cache_control", "is_error", "strict", "defer_loading", "citations"))
    outer = dict.fromkeys(("system", "thinking", "tool_choice", "stop_sequences", "output_config"))
    nulled = prompt(
        *loop(result("a", [text("b", **inner)], **inner)), tools=[READ | inner], **outer
    )
    assert nulled == prompt(*loop(result("a", "b")), tools=[READ])


def test_a_results_blocks_do_not_run_together_and_a_last_call_is_counted(renderer, prompt):
    use = {"type": "tool_use", "id": "a", "name": "read", "input": {"path": "x" * 500}}
    texts = [{"type": "text", "text": text} for text in ("12", "34", " 56")]
    result = {"type": "tool_result", "tool_use_id": "a", "content": texts}
    asked = [turn("user", "Go."), turn("assistant", [use])]
    assert "12\n34 56" in prompt(*asked, turn("user", [result]))
    assert count_tokens(renderer, {"messages": asked})["input_tokens"] > 500
