"""A reasoning item's `encrypted_content`, which is all that some clients send back of it.

It is only encoded: the same item shows the text anyway, and any gateway must be able to read it.
"""

from base64 import b64decode, b64encode
from typing import Any

_PREFIX = "warmroute:"


def pack(text: str) -> str:
    return _PREFIX + b64encode(text.encode()).decode()


def unpack(packed: Any) -> str:
    """Empty if another server made it."""
    if not isinstance(packed, str) or not packed.startswith(_PREFIX):
        return ""
    try:
        return b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
