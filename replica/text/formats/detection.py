"""A chat template's tool-call and reasoning formats, and its control tokens."""

from collections.abc import Callable, Sequence

from replica.text.formats.generic import to_generic_messages
from replica.text.formats.history import History
from replica.text.formats.probes import Probes
from replica.text.formats.reasoning import ANALYSIS, THINK, ReasoningMode
from replica.text.formats.tool_formats import GENERIC
from replica.text.messages import Chat, Message, Tool
from replica.text.template.escaping import new_nonce
from replica.text.tokenizer import Tokenizer

_TAIL_TOKENS = 32  # enough to hold any tag, a byte to a token


class TemplateFormats:
    def __init__(self, probe: Callable[..., str], tokenizer: Tokenizer, source: str) -> None:
        """`probe` is `ChatTemplate.probe`, and `source` the template's text."""
        self._tokenizer, added = tokenizer, tokenizer.added
        probes = Probes(probe, added, source)
        layout = probes.layout()
        self.tool_format = layout.tool_format if layout else GENERIC
        reasoning = ANALYSIS if self.tool_format.channels else probes.reasoning_format()
        self.supports_reasoning, self.reasoning_format = reasoning is not None, reasoning or THINK
        self._history = layout and History(layout, self._protect)
        self._reasoning_field = reasoning and probes.reasoning_field(reasoning)
        self._ends_with_message = probes.ends_with_message()

        # Not all of the tokens that frame turns are flagged as special. The tags inside a turn are
        # left as the tokenizer flags them.
        tags = [*self.tool_format.tags, *self.reasoning_format.tags]
        inner = () if self.reasoning_format.answer else tags
        framing = set(tokenizer.encode(probes.framing(), add_special_tokens=False))
        unflagged = {token for text, token in added.items() if text.strip() and text not in inner}
        self.control_tokens = tokenizer.special | (unflagged & framing)  # no request may spell one

        self._control_tags = [tag for tag in tags if added.get(tag) in self.control_tokens]
        self._placeholders = {t: new_nonce() for t in self._control_tags}
        self._end_placeholder = new_nonce()
        self.escapes_reasoning_tags = any(
            t in self._control_tags for t in self.reasoning_format.tags
        )
        # The generic prompt is plain text, so it cannot hold a control token.
        unusable = set() if layout else set(GENERIC.tags) & set(self._control_tags)
        # The tool-call and reasoning tags that are single tokens, with their ids.
        self.tag_ids = {tag: added[tag] for tag in tags if tag in added and tag not in unusable}

    def adapt(self, messages: list[Message], tools: list[Tool]) -> tuple[list[Message], list[Tool]]:
        """A conversation's calls, results, reasoning and tools, as this template renders them.

        It may add a leading system message. The caller folds that in, if there is no such role, and
        passes the rendered text through `restore`.
        """
        if self.supports_reasoning:
            messages = [*map(self._prepare_content, messages)]
        if self._history:
            messages, tools = self._history.adapt(messages, tools)
        else:
            messages, tools = to_generic_messages(messages, tools), []
        return [*map(self._place_reasoning, messages)], tools

    def restore(self, rendered: str) -> str:
        """Put in the control tokens that `adapt` wrote into messages, past their escaping."""
        for tag, placeholder in self._placeholders.items():
            rendered = rendered.replace(placeholder, tag)
        return rendered.replace(self._end_placeholder, self.reasoning_format.end)

    def reasoning_mode(self, chat: Chat, prompt: Sequence[int]) -> ReasoningMode:
        if not self.supports_reasoning:
            return "off"
        start, end = self.reasoning_format.start.strip(), self.reasoning_format.end
        role, text = (
            chat.messages[-1][key] if chat.messages else "" for key in ("role", "content")
        )
        if chat.continue_final_message:
            is_open = role == "assistant" and text.lstrip().startswith(start) and end not in text
            return "started" if is_open and not self.escapes_reasoning_tags else "off"
        may_end_with_text = self._ends_with_message or not chat.add_generation_prompt
        if may_end_with_text and text.rstrip().endswith((start, end)):
            return "optional"
        tail = self._tokenizer.decode(prompt[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(start):
            return "started"
        return "off" if tail.endswith(end) and not self.reasoning_format.answer else "optional"

    def _prepare_content(self, message: Message) -> Message:
        """Set an assistant's leading reasoning apart, and hide a closing tag that it only mentions.

        Templates take all that comes before that tag for reasoning, and drop it.
        """
        form, field = self.reasoning_format, self._reasoning_field
        if message["role"] != "assistant" or form.end not in message["content"]:
            return message
        if field != "content" and (field or self.escapes_reasoning_tags):
            message = form.split(message)
        if self.escapes_reasoning_tags or message["content"].lstrip().startswith(
            form.start.strip()
        ):
            return message
        return message | {"content": message["content"].replace(form.end, self._end_placeholder)}

    def _protect(self, text: str) -> str:
        for tag, placeholder in self._placeholders.items():
            text = text.replace(tag, placeholder)
        return text

    def _place_reasoning(self, message: Message) -> Message:
        field, form = self._reasoning_field, self.reasoning_format
        if not field or not (reasoning := message.get("reasoning_content")):
            return message
        if field == "content":
            section = self._protect(form.start) + reasoning + self._protect(form.end)
            return message | {"content": f"{section}\n\n{message['content']}"}
        return message | {field: reasoning}
