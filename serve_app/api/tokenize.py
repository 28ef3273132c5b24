"""/tokenize and /detokenize, as vLLM has them."""

from collections import Counter
from typing import Any

from pydantic import Field

from replica.errors import RequestError, check_count
from replica.protocol.requests import check_tokens
from replica.text.pieces import TokenLimit
from serve_app.api.bodies import Body
from serve_app.api.chat.request import ChatFields, Messages
from serve_app.api.renderer import Renderer
from serve_app.http import limits


class TokenizeBody(Body, ChatFields):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None


class DetokenizeBody(Body):
    tokens: list[int] = Field(max_length=limits.REPLY_ENTRIES, fail_fast=True)


def tokenize(renderer: Renderer, content: dict[str, Any]) -> dict[str, Any]:
    body = TokenizeBody.parse(content)
    param = "prompt" if body.messages is None else "messages"
    limit = TokenLimit(limits.REPLY_ENTRIES, param, "The limit of /tokenize")
    if body.prompt is not None and body.messages is None:
        tokens = renderer.tokenizer.encode_prompt(body.prompt, body.add_special_tokens, limit)
    elif body.messages is not None and body.prompt is None:
        tokens = renderer.encode(body.to_chat(body.messages), limit, content.get("cache_salt"))
    else:
        raise RequestError("Give either prompt or messages.", "prompt")
    limit.check(len(tokens))
    return {
        "count": len(tokens),
        "max_model_len": renderer.spec.max_length,
        "tokens": tokens.tolist(),
    }


def detokenize(renderer: Renderer, content: dict[str, Any]) -> dict[str, Any]:
    body = DetokenizeBody.parse(content)
    check_tokens("tokens", body.tokens, renderer.spec.architecture.vocab_size)
    token_bytes = renderer.tokenizer.token_bytes
    size = sum(len(token_bytes(token)) * count for token, count in Counter(body.tokens).items())
    check_count("tokens", size, limits.BODY_BYTES, "bytes of text")
    return {"prompt": renderer.tokenizer.decode(body.tokens)}
