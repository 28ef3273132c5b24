"""Incremental detokenization that never splits a character or leaks part of a stop string."""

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
        kept_special_tokens: Collection[int] = (),
    ) -> None:
        self._kept_special_tokens = kept_special_tokens
        self._tokenizer, self._stops = tokenizer, stops
        self._at_start = opens_text
        self._decoder = getincrementaldecoder("utf-8")("replace")
        self._held = ""  # text that may turn out to begin a stop string
        self.length = 0  # characters decoded, including those held back
        self.stopped = False

    def add(self, token: int, may_stop: bool = True) -> str:
        """Return the text that is now final. Special tokens are skipped, unless they are kept."""
        if token in self._tokenizer.special and token not in self._kept_special_tokens:
            return ""
        if self._at_start:
            data = self._tokenizer.first_token_bytes(token)
            self._at_start = False
        else:
            data = self._tokenizer.token_bytes(token)
        new = self._decoder.decode(data)
        self.length += len(new)
        text, num_held = self._held + new, len(self._held)
        if may_stop:
            found = [text.find(stop, max(0, num_held - len(stop) + 1)) for stop in self._stops]
            if (cut := min((at for at in found if at >= 0), default=None)) is not None:
                self.stopped, self._held = True, ""
                return text[:cut]
        safe_end = min((partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe_end:]
        return text[:safe_end]

    def finish(self) -> str:
        """Return the text that was held back."""
        held, self._held = self._held, ""
        return "" if self.stopped else held + self._decoder.decode(b"", final=True)


def partial_match(text: str, stop: str) -> int:
    """The index of the longest suffix of `text` that could grow into `stop`, or `len(text)`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
