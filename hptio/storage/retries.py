"""Retrying a request when the server is busy or the connection drops."""

import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC
from typing import Any, TypeVar

from hptio.runtime.workers import INTERRUPTED

R = TypeVar("R")

#: The pauses between attempts, in seconds.
PAUSES = (0.25, 0.5, 1, 2, 4, 8)
#: The longest wait that a server may ask for. Rate limits are counted over up to five minutes.
MOST_SECONDS = 300


def _timestamp(date: str) -> float:
    from email.utils import parsedate_to_datetime

    moment = parsedate_to_datetime(date)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _quota_reset(field: str) -> float:
    """The seconds until the spent quotas of a RateLimit header, `"api";r=0;t=55`, are renewed."""
    quotas = (dict(re.findall(r";\s*([rt])\s*=\s*(\d+)", each)) for each in field.split(","))
    return max((float(each.get("t", 0)) for each in quotas if each.get("r") == "0"), default=0)


def retry_delay(status: int, headers: Any) -> float | None:
    """The seconds that an HTTP response asks us to wait, or None if a retry cannot help."""
    if status not in (408, 429) and (status < 500 or status in (501, 505)):
        return None
    after = headers.get("Retry-After", "").strip()
    if after.replace(".", "", 1).isdecimal():
        return float(after)
    with suppress(ValueError, OverflowError):
        # By the server's clock, since ours may be off.
        now = _timestamp(headers["Date"]) if "Date" in headers else time.time()
        return max(0, _timestamp(after) - now)
    return _quota_reset(headers.get("RateLimit", ""))


def retried(call: Callable[[], R], pause_after: Callable[[Exception], float | None]) -> R:
    """Call a function until it succeeds, with growing pauses, and return its result.

    `pause_after` gives the least wait after an exception, or None if the failure is final.
    """
    for pause in PAUSES:
        try:
            return call()
        except Exception as error:
            asked = pause_after(error)
            if asked is None or asked > MOST_SECONDS:
                raise
            # Ranks that were refused together must not return together. No seeded state is used.
            if INTERRUPTED.wait(asked + pause * random.SystemRandom().uniform(0.5, 1)):
                raise
    return call()
