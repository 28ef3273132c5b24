"""Tells a Messages body from a chat's, for the route that takes both."""

from collections.abc import Mapping
from typing import Any

_FIELDS = "system", "output_config", "output_format"
_BLOCKS = (
    *("tool_use", "tool_result", "thinking", "redacted_thinking"),
    *("image", "document", "search_result"),
)
_CHAT_FIELDS = (
    *("response_format", "reasoning_effort", "truncation"),
    *("add_generation_prompt", "continue_final_message"),
)
_CHAT_MESSAGE_FIELDS = "tool_calls", "name", "reasoning_content", "reasoning", "refusal"


def is_messages_body(content: dict[str, Any], headers: Mapping[str, str]) -> bool:
    """Anything that only a chat has makes it a chat, and so does no sign of either."""
    messages, tools = _objects(content.get("messages")), _objects(content.get("tools"))
    choice = content.get("tool_choice")
    if (
        any(content.get(name) is not None for name in _CHAT_FIELDS)
        or isinstance(choice, str)
        or any("function" in tool for tool in tools)
        or any(message.get("role") in ("tool", "developer") for message in messages)
        or any(message.get(name) for message in messages for name in _CHAT_MESSAGE_FIELDS)
    ):
        return False
    blocks = (block for message in messages for block in _objects(message.get("content")))
    return (
        "anthropic-version" in headers
        or any(content.get(name) is not None for name in _FIELDS)
        or bool(tools)
        or any(block.get("type") in _BLOCKS for block in blocks)
    )


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
