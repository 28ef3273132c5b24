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
        # For each stop string, the length of the text's longest ending that begins it. Only that
        # ending and shorter ones can grow into the string, so no position is tried twice in vain.
        self._matched = [0] * len(stops)
        self.length = 0  # characters decoded, including those held back
        self.stopped_by = ""  # the stop string that ended the text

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
        if not self._stops:
            return new
        text, num_held = self._held + new, len(self._held)
        if may_stop:
            found = map(text.find, self._stops, [num_held - m for m in self._matched])
            if (cut := min((at for at in found if at >= 0), default=None)) is not None:
                self.stopped_by = next(stop for stop in self._stops if text.startswith(stop, cut))
                self._held = ""
                return text[:cut]
        self._matched = [
            len(text) - partial_match(text, stop, num_held - matched)
            for stop, matched in zip(self._stops, self._matched, strict=True)
        ]
        safe_end = len(text) - max(self._matched, default=0)
        self._held = text[safe_end:]
        return text[:safe_end]

    def finish(self) -> str:
        """Return the text that was held back."""
        held, self._held = self._held, ""
        return "" if self.stopped_by else held + self._decoder.decode(b"", final=True)


def partial_match(text: str, stop: str, start: int = 0) -> int:
    """The index of the longest suffix of `text` that could grow into `stop`, or `len(text)`."""
    at = text.find(stop[0], max(start, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
