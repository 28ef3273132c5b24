"""Turns a chat request into its prompt tokens, its output's grammar and its parser config."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from replica.errors import RequestError
from replica.input_processor import make_request
from replica.memo import NO_MEMO, Memo
from replica.model_config.spec import ModelSpec
from replica.protocol.namespace import SHARED, CacheNamespace
from replica.protocol.requests import GenerationRequest
from replica.protocol.token_ids import TokenIds
from replica.structured_output.checker import GrammarChecker
from replica.structured_output.grammar import GrammarBuilder
from replica.structured_output.response_format import response_schema
from replica.text.messages import Chat, Message
from replica.text.output_parser import ParserConfig
from replica.text.output_plan import OutputPlanner, WantedOutput
from replica.text.pieces import TokenLimit
from replica.text.reuse_hints import HintFinder, ReuseHints
from replica.text.template.chat_template import ChatTemplate
from replica.text.tokenizer import Tokenizer
from replica.text.truncation import Truncated, answer_room, truncate


class RenderedChat(NamedTuple):
    tokens: TokenIds
    grammar: str = ""
    parser_config: ParserConfig | None = None  # None: the output is all content
    banned_tokens: tuple[int, ...] = ()  # tokens that must not be sampled
    stop_tokens: tuple[int, ...] = ()
    kept: list[int] | None = None  # the indices of the messages in the prompt. None: all
    has_tool_results: bool = False
    hints: ReuseHints | None = None

    def to_request(
        self,
        spec: ModelSpec,
        request_id: str,
        options: Mapping[str, Any],
        end_token: int | None,
        memo: Memo = NO_MEMO,
        namespace: CacheNamespace = SHARED,
    ) -> GenerationRequest:
        if self.banned_tokens and not options.get("use_beam_search"):
            bias = {
                **(options.get("logit_bias") or {}),
                **dict.fromkeys(self.banned_tokens, -100.0),
            }
            options = {**options, "logit_bias": bias}
        if self.stop_tokens and not options.get("ignore_eos"):
            stops = [*(options.get("stop_token_ids") or ()), *self.stop_tokens]
            options = {**options, "stop_token_ids": stops}
        prompt = request_id, self.tokens, options, self.grammar, end_token
        request = make_request(spec, *prompt, ceiling=True, memo=memo, namespace=namespace)
        if self.hints:
            request = replace(request, **self.hints._asdict())
        may_call = self.parser_config and self.parser_config.tool_format
        return (
            replace(request, is_agent_turn=True) if may_call and self.has_tool_results else request
        )


class ChatRenderer:
    """Thread-safe."""

    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer) -> None:
        self.template = ChatTemplate(
            tokenizer, spec.settings.chat_template, spec.settings.tools_first
        )
        self._spec, self._tokenizer = spec, tokenizer
        self.compiler = GrammarChecker(spec, tokenizer.added)
        self._planner = OutputPlanner(self.template.formats, tokenizer, self.compiler)
        # Where every layer keeps every token, a prompt can resume at any block.
        needs_hints = len(spec.kv_groups) > 1 or spec.architecture.linear_attention
        self._hints = HintFinder(self.template) if needs_hints else None

    def render(
        self, chat: Chat, max_tokens: int | None = None, memo: Memo = NO_MEMO
    ) -> RenderedChat:
        """`max_tokens` is the room that truncation leaves for the answer."""
        wanted = WantedOutput.of(chat)
        if chat.continue_final_message:
            _check_continuable(chat, wanted)
        kept, tokens = self._prompt(chat, max_tokens, memo)
        has_results = any(message.get("role") == "tool" for message in chat.messages)
        plan, hints = self._planner.plan(chat, wanted, tokens), None
        if self._hints:
            if kept is not None:
                chat = replace(chat, messages=[chat.messages[n] for n in kept], inner_marks=())
            hints = self._hints.find(chat, tokens, memo)
        return RenderedChat(tokens, *plan, kept, has_results, hints)

    def grammar(self, response_format: Mapping[str, Any] | None) -> str:
        """The grammar for a completion of a raw prompt, or "" if it is unconstrained."""
        if (schema := response_schema(response_format)) is None:
            return ""
        builder = GrammarBuilder({})
        return self.compiler.check(builder.build("off", [builder.json(schema)]))

    def _prompt(self, chat: Chat, max_tokens: int | None, memo: Memo) -> Truncated:
        limit = TokenLimit(self._spec.max_length, "messages", note=self._spec.max_length_note)

        def encode(messages: list[Message]) -> TokenIds:
            return self.template.encode_prompt(replace(chat, messages=messages), limit, memo)

        if chat.truncation == "disabled":
            return Truncated(None, encode(chat.messages))
        if chat.truncation != "auto":
            raise RequestError("truncation must be auto or disabled.", "truncation")
        budget = limit.tokens - answer_room(limit.tokens, max_tokens)
        shows_reasoning = self.template.formats.supports_reasoning
        return truncate(chat.messages, budget, encode, self._tokenizer, shows_reasoning, memo)


def _check_continuable(chat: Chat, wanted: WantedOutput) -> None:
    if chat.messages[-1].get("tool_calls"):
        reason = "The last message cannot be continued, as it has tool calls: send their results."
        raise RequestError(reason, "messages")
    if chat.messages[-1]["content"].strip() and wanted.schema is not None:
        reason = (
            "response_format describes a whole answer, so it cannot continue one that is begun."
        )
        raise RequestError(reason, "response_format")
