"""Turns chats and raw prompts into requests for engines. Every API's translation ends here."""

import copy
import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from replica.input_processor import CheckedOptions, make_request
from replica.memo import NO_MEMO, Memo, MemoStore
from replica.model_config.adapters import AdapterSpec
from replica.model_config.spec import ModelSpec
from replica.protocol.namespace import SHARED, CacheNamespace
from replica.protocol.requests import GenerationRequest
from replica.protocol.token_ids import TokenIds
from replica.text.chat import ChatRenderer
from replica.text.messages import Chat
from replica.text.output_parser import ParserConfig
from replica.text.output_processor import OutputProcessor
from replica.text.pieces import TokenLimit
from replica.text.tokenizer import Tokenizer
from replica.text.truncation import answer_room
from serve_app.api.cache_hints import CacheMark, with_retention
from serve_app.observability.misses.origins import ChatOrigin, Origin, RawOrigin
from serve_app.replay.replayer import Replay, Replayer


@dataclass(frozen=True)
class RenderedPrompt:
    """An engine's request, with what the gateway keeps in order to read its outputs."""

    request: GenerationRequest  # with no id yet: the Dispatcher gives each attempt one
    origin: Origin  # traces its tokens back to the body, to explain a cache miss
    opens_text: bool = False  # the answer is a new text, and does not continue the prompt
    parser_config: ParserConfig | None = None  # the reasoning and tool calls to look for
    text: str = ""  # of a raw prompt, if the reply needs it
    replay: Replay | None = None  # of a chat
    _secret: bytes = field(default_factory=secrets.token_bytes, repr=False)

    def call_id(self, choice: int, number: int) -> str:
        """The id of a choice's tool call. Every API must give its client this one."""
        digest = hashlib.blake2b(f"{choice} {number}".encode(), digest_size=12, key=self._secret)
        return f"call_{digest.hexdigest()}"


class Renderer:
    """Safe to use from several threads."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.tokenizer = spec, Tokenizer(spec.files())
        self.chats = ChatRenderer(spec, self.tokenizer)
        self.chats.compiler.prepare()
        ends = *spec.end_tokens, self.tokenizer.end_token
        self.replayer = Replayer(self.chats, self.tokenizer, ends)
        self._memos = MemoStore()
        self.name, self._namespace = spec.name, SHARED  # `name` is the `model` of replies

    def for_caller(self, group: str, adapter: AdapterSpec | None) -> Self:
        """The same renderer, for one cache group's requests to the model or to an adapter."""
        own = copy.copy(self)
        own.name = adapter.name if adapter else self.spec.name
        own._namespace = CacheNamespace(group=group, adapter=adapter.digest if adapter else "")
        return own

    def chat(
        self, chat: Chat, options: Mapping[str, Any], marks: Sequence[CacheMark] = ()
    ) -> RenderedPrompt:
        namespace = self._namespace._replace(salt=options.get("cache_salt") or "")
        memo = self._memo(namespace)
        rendered = self.chats.render(chat, options.get("max_tokens"), memo)
        if rendered.kept is not None:
            chat = replace(chat, messages=[chat.messages[index] for index in rendered.kept])
        room = self.spec.max_length - 1
        if chat.truncation == "auto":
            room -= answer_room(self.spec.max_length, options.get("max_tokens")) // 2
        replay = self.replayer.replay(chat, rendered.tokens, namespace, room, memo)
        request = rendered._replace(tokens=replay.tokens).to_request(
            self.spec, "", options, self.tokenizer.end_token, memo, namespace
        )
        template = self.chats.template
        return RenderedPrompt(
            request=with_retention(request, marks, chat, rendered.kept, template, self.tokenizer),
            origin=ChatOrigin(
                self.tokenizer, template, chat, rendered.tokens, replay.shifts, rendered.kept
            ),
            opens_text=not chat.continue_final_message,
            parser_config=rendered.parser_config,
            replay=replay,
        )

    def encode(self, chat: Chat, limit: TokenLimit, cache_salt: Any = None) -> TokenIds:
        """The tokens that `chat` would give, however long the context is."""
        namespace = self._namespace._replace(salt=cache_salt if isinstance(cache_salt, str) else "")
        # A user may leave its salt out here, where no block is cached.
        memo = self._memo(namespace) if namespace.salt else NO_MEMO
        rendered, room = self.chats.template.encode_prompt(chat, limit, memo), self.spec.max_length
        return self.replayer.replay(chat, rendered, namespace, room - 1, memo).tokens

    async def remember(self, prompt: RenderedPrompt, output: OutputProcessor) -> None:
        """Keep a finished answer for the next turn. That must precede the reply's last event."""
        if prompt.replay:
            await self.replayer.remember(prompt.replay, output, prompt.call_id)

    def raw(
        self,
        prompt: str | Sequence[int] | bytes,
        options: CheckedOptions,
        grammar: str,
        add_special_tokens: bool,
    ) -> RenderedPrompt:
        """`prompt` is a text, token ids or embeddings."""
        namespace = self._namespace._replace(salt=options.cache_salt)
        tokenizer, text, memo = self.tokenizer, None, self._memo(namespace)
        if isinstance(prompt, str):
            limit = TokenLimit(self.spec.max_length, "prompt", note=self.spec.max_length_note)
            text, prompt = prompt, tokenizer.encode_prompt(prompt, add_special_tokens, limit, memo)
        given = prompt, options, grammar, tokenizer.end_token
        request = make_request(self.spec, "", *given, memo=memo, namespace=namespace)
        return RenderedPrompt(request, RawOrigin(tokenizer, text, add_special_tokens))

    def output_processor(self, prompt: RenderedPrompt) -> OutputProcessor:
        return OutputProcessor(
            prompt.request,
            self.tokenizer,
            opens_text=prompt.opens_text,
            parser_config=prompt.parser_config,
        )

    def _memo(self, namespace: CacheNamespace) -> Memo:
        """With no prefix caching, a reply's speed must tell nothing of earlier prompts."""
        return self._memos.memo(namespace) if self.spec.settings.enable_prefix_caching else NO_MEMO
