"""The headers by which OpenAI's API tells a client of its rate limits."""

import math
from typing import Literal

RATE_LIMIT_HEADERS = [
    f"x-ratelimit-{part}-{kind}"
    for kind in ("requests", "tokens")
    for part in ("limit", "remaining", "reset")
]


def rate_limit_headers(
    kind: Literal["requests", "tokens"], limit: float, remaining: float, reset_s: float
) -> dict[str, str]:
    """`reset_s` is the time until all of the limit is there again."""
    minutes, seconds = divmod(math.ceil(reset_s), 60)
    return {
        f"x-ratelimit-limit-{kind}": str(int(limit)),
        f"x-ratelimit-remaining-{kind}": str(max(0, int(remaining))),
        f"x-ratelimit-reset-{kind}": f"{minutes}m{seconds}s" if minutes else f"{seconds}s",
    }
