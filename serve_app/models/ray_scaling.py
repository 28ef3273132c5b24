"""Scales an extra model so that Serve's application is RUNNING whatever becomes of it.

An application is DEPLOYING until each deployment has its `min_replicas`, but stays RUNNING while
one autoscales. So Serve is told a minimum of 0, and this policy keeps the real one.
"""

import time
from typing import Any

from ray.serve.config import AutoscalingContext

from router.adapter import ScalingPolicy

_GRACE_S = 5  # for a gateway to notice that the last replica has gone, and to call for another


class ExtraScalingPolicy(ScalingPolicy):
    """While a call waits and no replica runs, Serve keeps one starting and does not ask this.

    `ExtraRayServeClient` makes that call. Without it, a replica that has not started is removed.
    """

    _last_running_at = float("-inf")

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        if context.current_num_replicas:
            self._last_running_at = time.monotonic()
            return super().__call__(context)
        is_recent = time.monotonic() - self._last_running_at < _GRACE_S
        return context.target_num_replicas if is_recent else 0, context.policy_state
