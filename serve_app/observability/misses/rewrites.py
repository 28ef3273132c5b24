"""Finds where a chat template has rewritten what it showed, or was answered, a turn ago."""

from bisect import bisect_left
from dataclasses import replace

from replica.text.messages import Chat
from replica.text.template.chat_template import ChatTemplate


def find_rewrite(template: ChatTemplate, chat: Chat, text: str) -> range | None:
    """The characters of the prompt `text` among which the first change lies, if there is one."""
    roles = [message["role"] for message in chat.messages]
    index = max((i for i, role in enumerate(roles[:-1]) if role == "assistant"), default=0)
    if not index:
        return None
    asked = replace(
        chat,
        messages=chat.messages[:index],
        add_generation_prompt=True,
        continue_final_message=False,
    )
    before = template.render(asked)
    if not text.startswith(before):
        at = bisect_left(range(len(before)), True, key=lambda n: before[: n + 1] != text[: n + 1])
        return range(at, at)
    turn, rest = chat.messages[index], text[len(before) :]
    # Where the turn has ended at the latest.
    end = rest.rfind(chat.messages[index + 1]["content"].strip())
    shown = rest[:end] if end > 0 else rest
    reasoning = turn.get("reasoning_content") if template.formats.supports_reasoning else None
    parts = reasoning or "", turn["content"]
    if all(part.strip() in shown for part in parts):
        return None
    return range(len(before), len(before) + len(shown))
