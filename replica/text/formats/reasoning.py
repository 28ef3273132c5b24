"""How each model family sets its reasoning apart from its answer."""

from typing import Literal, NamedTuple, TypeAlias

from replica.text.messages import Message

# Whether the output has a reasoning section: never, if it opens with the start tag, or from its
# first token, because the prompt ended with that tag.
ReasoningMode: TypeAlias = Literal["off", "optional", "started"]


class ReasoningFormat(NamedTuple):
    start: str
    end: str
    tags: tuple[str, ...]  # the parts that a vocabulary may have as single tokens
    answer: str = ""  # what comes before the answer, with or without reasoning

    @classmethod
    def between(cls, start: str, end: str) -> "ReasoningFormat":
        return cls(start, end, (start, end))

    def split(self, message: Message) -> Message:
        """Move a leading section from an assistant's content to `reasoning_content`."""
        content, start = message["content"].lstrip(), self.start.strip()
        if message["role"] != "assistant" or not content.startswith(start):
            return message
        reasoning, found, content = content[len(start) :].partition(self.end)
        split = {"reasoning_content": reasoning.strip("\n"), "content": content.lstrip("\n")}
        return message | split if found else message


THINK = ReasoningFormat.between("<think>", "</think>")
ANALYSIS = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    ("<|channel|>", "<|message|>", "<|end|>", "<|start|>"),
    answer="<|channel|>final<|message|>",
)
REASONING_FORMATS = (
    ANALYSIS,  # gpt-oss
    ReasoningFormat(  # Muse
        " to=self<|message|>",
        "<|eom|><|start|>assistant",
        ("<|message|>", "<|eom|>", "<|start|>"),
        answer=" to=user<|message|>",
    ),
    ReasoningFormat("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>")),  # Gemma 4
    ReasoningFormat.between("<seed:think>", "</seed:think>"),
    ReasoningFormat.between("[THINK]", "[/THINK]"),  # Mistral
    THINK,
)
