"""Turns tokens into text one at a time, never splitting a character or leaking a stop string."""

from codecs import getincrementaldecoder
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from replica.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(
        self,
        tokenizer: "Tokenizer",
        stops: Sequence[str] = (),
        *,
        opens_text: bool = False,
        shown: Collection[int] = (),
    ) -> None:
        self._shown = shown
        self._tokenizer, self._stops, self._opening = tokenizer, stops, opens_text
        self._decoder = getincrementaldecoder("utf-8")("replace")
        self._held = ""  # text that may turn out to begin a stop string
        self.length = 0  # characters decoded, held or not
        self.stopped = False

    def add(self, token: int, may_stop: bool = True) -> str:
        """Return the text that is now certain. Special tokens have none, unless `shown`."""
        if token in self._tokenizer.special and token not in self._shown:
            return ""
        read = self._tokenizer.opening_bytes if self._opening else self._tokenizer.token_bytes
        self._opening = False
        new = self._decoder.decode(read(token))
        self.length += len(new)
        text, old = self._held + new, len(self._held)
        if may_stop:
            found = [text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops]
            if (cut := min((at for at in found if at >= 0), default=None)) is not None:
                self.stopped, self._held = True, ""
                return text[:cut]
        certain = min((partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """Return what was held back."""
        held, self._held = self._held, ""
        return "" if self.stopped else held + self._decoder.decode(b"", final=True)


def partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` could complete begins."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
