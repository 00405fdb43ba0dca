"""Scales the timeouts and retries of the bucket client libraries to storage_retry_seconds.

Left alone, TensorStore waits for ever on a stalled connection and tries a request 32 times, and s3fs 125 times.
"""

import logging
import math
import os
from functools import cache
from typing import Any

from maxtext.storage import access

TRIES, GCSFS_SECONDS = 6, 35  # gcsfs's tries of one request, and its pauses between them. It has no setting for them.
MIN_STALL_SECONDS, MAX_STALL_SECONDS = 5.0, 60.0


def stall_timeout() -> float:
    """Returns the seconds without a byte after which a request has stalled. A moving transfer has no limit."""
    return min(max(access.retry_limit() / TRIES, MIN_STALL_SECONDS), MAX_STALL_SECONDS)


def fsspec_options(scheme: str) -> dict[str, Any]:
    """Returns the options of an fsspec client, except those that the user has set in fsspec's configuration."""
    import fsspec

    limits: dict[str, Any] = {}
    if scheme == "gs":
        import aiohttp

        _bound_gcsfs_retries()
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback of each error that it raises.
        limits["requests_timeout"] = aiohttp.ClientTimeout(sock_connect=stall_timeout(), sock_read=stall_timeout())
    if scheme == "s3":
        import s3fs

        s3fs.S3FileSystem.retries = 1  # It has two loops of its own around botocore's.
        retries = {"mode": "standard", "total_max_attempts": 3 if access.retry_limit() >= 3 * stall_timeout() else 1}
        limits["config_kwargs"] = {
            "connect_timeout": stall_timeout(),
            "read_timeout": stall_timeout(),
            "retries": retries,
        }
    configured = fsspec.config.apply_config(fsspec.get_filesystem_class(scheme), {})
    # Other hosts write to the same folders, so a listing is never reused.
    return {name: value for name, value in limits.items() if name not in configured} | {"use_listings_cache": False}


@cache
def _bound_gcsfs_retries() -> None:
    """Turns off gcsfs's own retries where they would outlast storage_retry_seconds. `with_retries` then retries."""
    import gcsfs.retry

    retriable = gcsfs.retry.is_retriable
    gcsfs.retry.is_retriable = lambda error: access.retry_limit() >= GCSFS_SECONDS and retriable(error)


def tensorstore_options(driver: str) -> dict[str, Any]:
    """Returns a TensorStore kvstore's retry options, whose pauses double and sum to about storage_retry_seconds."""
    # These have no place in a spec. TensorStore reads them before its first request.
    os.environ.setdefault("TENSORSTORE_CURL_CONNECT_TIMEOUT_SECONDS", str(math.ceil(stall_timeout())))
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", str(math.ceil(stall_timeout())))
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")
    pauses = {"initial_delay": f"{access.retry_limit() / 2**TRIES:f}s", "max_delay": f"{access.retry_limit() / 2:f}s"}
    return {f"{driver}_request_retries": {"max_retries": TRIES, **pauses}}
