"""A prompt's token ids are an array, which is copied, hashed and sent as one run of bytes."""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    TokenIds: TypeAlias = array[int]
else:
    TokenIds = array  # which takes no subscript before Python 3.12


def token_ids(tokens: Iterable[int] | bytes = ()) -> TokenIds:
    """A new array, of these ids or of another's bytes."""
    return array("I", tokens)
