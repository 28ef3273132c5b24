"""Turns a request's body into token ids, and the reply that is to be filled in."""

from typing import Any, TypeVar

from replica.errors import RequestError, check_count
from replica.input_processor import make_request
from replica.model_config.spec import ModelSpec
from replica.prompt_embeds import read_embeds
from replica.protocol.requests import check_tokens
from replica.text.chat import ChatRenderer
from replica.text.output_processor import OutputProcessor
from replica.text.tokenizer import Tokenizer
from serve_app.api import bodies
from serve_app.api.formats import ChatFormat, CompletionFormat
from serve_app.api.replies import ChoicesReply, Reply
from serve_app.api.responses.body import ResponsesBody, renamed
from serve_app.api.responses.reply import ResponsesReply
from serve_app.http import limits
from serve_app.http.errors import ApiError
from serve_app.observability.misses.origins import ChatOrigin, Origin, RawOrigin

AnyBody = TypeVar("AnyBody", bound=bodies.Body)


class Prompts:
    """Safe to use from several threads."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._tokenizer = spec, Tokenizer(spec.files())
        self._chats = ChatRenderer(spec, self._tokenizer)
        self._chats.compiler.prepare()

    def chat(self, content: dict[str, Any]) -> Reply:
        body = self._parse(bodies.ChatBody, content)
        answer, origin = self._chat(body)
        form = ChatFormat(self._tokenizer, body)
        return ChoicesReply([answer], [origin], body, form, self._spec.name)

    def respond(self, content: dict[str, Any]) -> Reply:
        body = self._parse(ResponsesBody, content)
        try:
            answer, origin = self._chat(bodies.ChatBody.of(body.as_chat()))
        except RequestError as error:
            raise renamed(error) from None
        return ResponsesReply(answer, origin, body, self._spec.name)

    def complete(self, content: dict[str, Any]) -> Reply:
        body = self._parse(bodies.CompletionBody, content)
        options, prompts, tokenizer = body.options(), body.prompts(), self._tokenizer
        count = len(body.prompt_embeds) + len(prompts)
        check_count("prompt", count, limits.PROMPTS, "prompts")
        check_count("n", count * (options["n"] or 1), limits.CHOICES, "choices over all prompts")
        shape = self._spec.architecture.embedding_size, self._spec.max_length
        embeds = [read_embeds(text, *shape) for text in body.prompt_embeds]
        longest = max((len(p) for p in prompts if isinstance(p, str)), default=0)
        tokenizer.check_length("prompt", self._spec.max_length, longest)
        grammar, answers, origins = self._chats.grammar(body.response_format), [], list[Origin]()
        for prompt in [*embeds, *prompts]:
            given = (
                tokenizer.encode(prompt, body.add_special_tokens)
                if isinstance(prompt, str)
                else prompt
            )
            request = make_request(self._spec, "", given, options, grammar, tokenizer.end_token)
            answers.append(OutputProcessor(request, tokenizer))
            text = prompt if isinstance(prompt, str) else None
            origins.append(RawOrigin(tokenizer, text, body.add_special_tokens))
        if body.echo:
            echoed = sum(len(answer.request.prompt) * len(answer.choices) for answer in answers)
            limits.check_entries("echo", echoed * (1 + (body.logprobs or 0)))
        texts = [""] * len(embeds)
        if body.echo or body.logprobs is not None:
            texts += [p if isinstance(p, str) else tokenizer.decode(p) for p in prompts]
        form = CompletionFormat(tokenizer, body, answers, texts)
        return ChoicesReply(answers, origins, body, form, self._spec.name)

    def any_kind(self, content: dict[str, Any]) -> Reply:
        if content.get("messages") is not None:
            return self.chat(content)
        return self.complete(content) if content.get("input") is None else self.respond(content)

    def tokenize(self, content: dict[str, Any]) -> dict[str, Any]:
        body = self._parse(bodies.TokenizeBody, content)
        if body.prompt is not None and body.messages is None:
            tokens = self._tokenizer.encode(body.prompt, body.add_special_tokens)
        elif body.messages is not None and body.prompt is None:
            chat = body.chat(body.messages)
            parts = chat.messages, chat.tools, chat.chat_template_kwargs
            tokens = self._chats.template.encode(*parts, body.add_generation_prompt)
        else:
            raise RequestError("Give either prompt or messages.", "prompt")
        return {"count": len(tokens), "max_model_len": self._spec.max_length, "tokens": tokens}

    def detokenize(self, content: dict[str, Any]) -> dict[str, Any]:
        body = self._parse(bodies.DetokenizeBody, content)
        check_tokens("tokens", body.tokens, self._spec.architecture.vocab_size)
        return {"prompt": self._tokenizer.decode(body.tokens)}

    def check_model(self, name: str | None) -> None:
        if name not in (None, self._spec.name):
            message = (
                f"The model {name!r:.200} does not exist. This server has {self._spec.name!r}."
            )
            raise ApiError(404, message, param="model", code="model_not_found")

    def _parse(self, kind: type[AnyBody], content: dict[str, Any]) -> AnyBody:
        body = kind.of(content)
        self.check_model(body.model)
        return body

    def _chat(self, body: bodies.ChatBody) -> tuple[OutputProcessor, Origin]:
        options, chat = body.options(), body.chat(body.messages)
        origin = ChatOrigin(self._tokenizer, self._chats.template, chat)
        rendered = self._chats.render(chat)
        request = rendered.to_request(self._spec, "", options, self._tokenizer.end_token)
        config = rendered.parser_config
        return OutputProcessor(
            request, self._tokenizer, opens_text=True, parser_config=config
        ), origin
