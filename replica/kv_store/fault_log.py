"""Logs the store's faults: one line for each kind, and then at most one a minute."""

import json
import math
import time
from collections import Counter

from replica.logger import logger

_PERIOD_S = 60.0


class FaultLog:
    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}
        self._unlogged = Counter[str]()

    def add(self, event: str, reason: object) -> None:
        self._unlogged[event] += 1
        if (now := time.monotonic()) > self._logged_at.get(event, -math.inf) + _PERIOD_S:
            self._logged_at[event], count = now, self._unlogged.pop(event)
            logger.warning(f"kv_store event={event} count={count} reason={json.dumps(str(reason))}")
