"""The APIs that generate. Each is two translations: its body's `render`, and its formatter."""

from collections.abc import Callable
from typing import Any, NamedTuple

from serve_app.api.bodies import GenerationBody
from serve_app.api.chat.reply import ChatFormatter
from serve_app.api.chat.request import ChatBody
from serve_app.api.completions.reply import CompletionFormatter
from serve_app.api.completions.request import CompletionBody
from serve_app.api.formatter import Formatter
from serve_app.api.messages.reply import MessagesFormatter
from serve_app.api.messages.request import MessagesBody
from serve_app.api.renderer import RenderedPrompt, Renderer
from serve_app.api.responses.reply import ResponsesFormatter
from serve_app.api.responses.request import ResponsesBody


class GenerationApi(NamedTuple):
    path: str
    summary: str
    body: type[GenerationBody]
    formatter: Callable[[Any, list[RenderedPrompt], Renderer], Formatter]  # from a parsed body


CHAT = GenerationApi("/v1/chat/completions", "Answer a chat", ChatBody, ChatFormatter)
COMPLETIONS = GenerationApi(
    "/v1/completions", "Continue a prompt", CompletionBody, CompletionFormatter
)
RESPONSES = GenerationApi("/v1/responses", "Make a response", ResponsesBody, ResponsesFormatter)
MESSAGES = GenerationApi("/v1/messages", "Make a message", MessagesBody, MessagesFormatter)
GENERATION_APIS = CHAT, COMPLETIONS, RESPONSES, MESSAGES
