"""A model's tokenizer."""

import re
from functools import cached_property

from transformers import AutoTokenizer

from replica.errors import RequestError, SetupError, one_line
from replica.model_config.files import ModelFiles

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# In a byte-level vocabulary a printable byte stands for itself, and the rest count up from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)
}


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, files: ModelFiles) -> None:
        if not files.tokenizer():
            raise SetupError(f"the model {files.model!r} has no tokenizer.json")
        try:
            self.loaded = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
            self.backend = self.loaded.backend_tokenizer
        except Exception as error:
            reason = one_line(error)
            raise SetupError(f"the tokenizer of {files.model!r} does not load: {reason}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.end_token: int | None = self.loaded.eos_token_id
        self._added = self.backend.get_added_tokens_decoder()
        self.special = frozenset(token for token, added in self._added.items() if added.special)
        self.added: dict[str, int] = {added.content: token for token, added in self._added.items()}

        decoder = self.backend.decoder
        self._byte_level = decoder is not None and b'"ByteLevel"' in decoder.__getstate__()
        self._bytes: dict[int, bytes] = {}
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor))

    @cached_property
    def _longest_token(self) -> int:
        """In characters."""
        return max(map(len, self.backend.get_vocab()))

    def check_length(self, param: str, max_tokens: int, characters: int) -> None:
        """Refuse a text that could not fit even if all of its tokens were the longest there is."""
        if characters > max_tokens * self._longest_token:
            raise RequestError(
                f"The model's maximum context length is {max_tokens} tokens, "
                f"but {param} has {characters} characters.",
                param,
            )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenize a raw prompt, in which special tokens are the caller's to write."""
        check_unicode(text, "prompt")
        # The batch call lets go of the interpreter's lock.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def starts(self, text: str, add_special_tokens: bool) -> list[int]:
        """The character at which each token begins."""
        (encoding,) = self.backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return [start for start, _ in encoding.offsets]

    def decode(self, tokens: list[int]) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text that has begun. It may be part of a character."""
        if token not in self._bytes:
            piece = self.backend.id_to_token(token) or ""  # a model may have spare ids
            if token in self._added:
                found = piece.encode()
            elif self._byte_level and all(char in _BYTE_OF for char in piece):
                found = bytes(_BYTE_OF[char] for char in piece)
            elif match := _BYTE_TOKEN.fullmatch(piece):
                found = bytes.fromhex(match[1])
            else:
                found = self.decode([*self._anchor, token])[self._anchor_length :].encode()
            self._bytes[token] = found
        return self._bytes[token]

    def opening_bytes(self, token: int) -> bytes:
        """What a token adds as a text's first: SentencePiece drops the space before it."""
        found = self.token_bytes(token)
        dropped = found.startswith(b" ") and not self.decode([token]).startswith(" ")
        return found[1:] if dropped else found


def check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{param} has half of a surrogate pair.", param) from error
