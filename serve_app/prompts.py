"""Turns a request's body into token ids, and the reply that is to be filled in."""

from typing import Any, TypeVar

from replica.embeds import read_embeds
from replica.errors import RequestError
from replica.model.spec import ModelSpec
from replica.options import Options, check_count, make_request
from replica.protocol import check_tokens
from replica.text.answer import Answer
from replica.text.tokenizer import Tokenizer
from serve_app import limits, schemas
from serve_app.errors import ApiError
from serve_app.formats import ChatFormat, CompletionFormat
from serve_app.replies import Reply

AnyBody = TypeVar("AnyBody", bound=schemas.Body)


class Prompts:
    """Safe to use from several threads."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._tokenizer = spec, Tokenizer(spec.files())
        self._room = spec.max_length, self._tokenizer.longest_token

    def chat(self, raw: bytes) -> Reply:
        body = self._parse(schemas.ChatBody, raw)
        options, messages = body.options(), schemas.template_messages(body.messages)
        limits.check_characters("messages", sum(len(m["content"]) for m in messages), *self._room)
        answers = [self._answer(self._tokenizer.encode_chat(messages), options, opens_text=True)]
        return Reply(answers, body, ChatFormat(self._tokenizer, body), self._spec.name)

    def complete(self, raw: bytes) -> Reply:
        body = self._parse(schemas.CompletionBody, raw)
        options, prompts, tokenizer = body.options(), body.prompts(), self._tokenizer
        count = len(body.prompt_embeds) + len(prompts)
        check_count("prompt", count, limits.PROMPTS, "prompts")
        check_count("n", count * (options.n or 1), limits.CHOICES, "choices over all prompts")
        shape = self._spec.architecture.hidden_size, self._spec.max_length
        embeds = [read_embeds(text, *shape) for text in body.prompt_embeds]
        longest = max((len(p) for p in prompts if isinstance(p, str)), default=0)
        limits.check_characters("prompt", longest, *self._room)
        encoded = (
            tokenizer.encode(p, body.add_special_tokens) if isinstance(p, str) else p
            for p in prompts
        )
        answers = [self._answer(prompt, options, opens_text=False) for prompt in embeds]
        answers += [self._answer(prompt, options, opens_text=False) for prompt in encoded]
        if body.echo:
            echoed = sum(len(answer.request.prompt) * len(answer.choices) for answer in answers)
            limits.check_entries("echo", echoed * (1 + (body.logprobs or 0)))
        texts = [""] * len(embeds)
        if body.echo or body.logprobs is not None:
            texts += [p if isinstance(p, str) else tokenizer.decode(p) for p in prompts]
        form = CompletionFormat(tokenizer, body, answers, texts)
        return Reply(answers, body, form, self._spec.name)

    def tokenize(self, raw: bytes) -> dict[str, Any]:
        body = self._parse(schemas.TokenizeBody, raw)
        if body.prompt is not None and body.messages is None:
            tokens = self._tokenizer.encode(body.prompt, body.add_special_tokens)
        elif body.messages is not None and body.prompt is None:
            messages = schemas.template_messages(body.messages)
            tokens = self._tokenizer.encode_chat(messages, body.add_generation_prompt)
        else:
            raise RequestError("Give either prompt or messages.", "prompt")
        return {"count": len(tokens), "max_model_len": self._spec.max_length, "tokens": tokens}

    def detokenize(self, raw: bytes) -> dict[str, Any]:
        body = self._parse(schemas.DetokenizeBody, raw)
        check_tokens("tokens", body.tokens, self._spec.architecture.vocab_size)
        return {"prompt": self._tokenizer.decode(body.tokens)}

    def check_model(self, name: str | None) -> None:
        if name not in (None, self._spec.name):
            message = (
                f"The model {name!r:.200} does not exist. This server has {self._spec.name!r}."
            )
            raise ApiError(404, message, param="model", code="model_not_found")

    def _parse(self, kind: type[AnyBody], raw: bytes) -> AnyBody:
        body = kind.parse(raw)
        self.check_model(body.model)
        return body

    def _answer(self, prompt: list[int] | bytes, options: Options, opens_text: bool) -> Answer:
        request = make_request(self._spec, self._tokenizer.end_token, "", prompt, options)
        return Answer(request, self._tokenizer, options.stops, opens_text=opens_text)
