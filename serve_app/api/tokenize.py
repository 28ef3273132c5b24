"""/tokenize and /detokenize, as vLLM has them."""

from typing import Any

from pydantic import Field

from replica.errors import RequestError
from replica.protocol.requests import check_tokens
from serve_app.api.bodies import Body
from serve_app.api.chat.request import ChatFields, ChatMessage
from serve_app.api.renderer import Renderer
from serve_app.http import limits


class TokenizeBody(Body, ChatFields):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[ChatMessage] | None = Field(None, min_length=1, max_length=limits.MESSAGES)
    add_generation_prompt: bool = True


class DetokenizeBody(Body):
    tokens: list[int]


def tokenize(renderer: Renderer, content: dict[str, Any]) -> dict[str, Any]:
    body = TokenizeBody.parse(content, renderer.spec)
    if body.prompt is not None and body.messages is None:
        tokens = renderer.tokenizer.encode(body.prompt, body.add_special_tokens)
    elif body.messages is not None and body.prompt is None:
        chat = body.to_chat(body.messages)
        tokens = renderer.chats.template.encode(
            chat.messages, chat.tools, chat.chat_template_kwargs, body.add_generation_prompt
        )
    else:
        raise RequestError("Give either prompt or messages.", "prompt")
    return {"count": len(tokens), "max_model_len": renderer.spec.max_length, "tokens": tokens}


def detokenize(renderer: Renderer, content: dict[str, Any]) -> dict[str, Any]:
    body = DetokenizeBody.parse(content, renderer.spec)
    check_tokens("tokens", body.tokens, renderer.spec.architecture.vocab_size)
    return {"prompt": renderer.tokenizer.decode(body.tokens)}
