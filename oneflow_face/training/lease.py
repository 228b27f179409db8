"""A lease on a run at a URL, which keeps two jobs from writing it. A store has no locks.

Each job writes only its own file, `.lease/GENERATION-ID.json`, and the highest name holds the run.
So no store's conditional write is needed. A job takes the next generation once the holder has
released its lease, or has not renewed it for as long as it promised. If that holder was only cut
off, it finds the later generation before it writes anything more.
"""

import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, ValidationError

from oneflow_face.errors import JobError, UserError
from oneflow_face.system.bucket import Bucket, StoreError

log = logging.getLogger(__name__)

_RENEWALS = 6
"""A lease is renewed this many times in its term, so that one late renewal does not lose it."""

_FOLDER = ".lease"
_NAME = re.compile(rf"{re.escape(_FOLDER)}/(\d{{9}})-[0-9a-f]{{16}}\.json")


class LeaseLostError(JobError):
    """Another job has taken the run over."""


class _Terms(BaseModel):
    format_version: Literal[1] = 1
    launch_id: str
    host: str
    seconds: float
    renewals: int = 0
    released: bool = False


class Lease:
    def __init__(self, url: str, launch_id: str, seconds: float) -> None:
        """Take the lease. That waits if the last holder has died, and refuses if it is alive."""
        self._bucket, self._released = Bucket(url), threading.Event()
        self._terms = _Terms(launch_id=launch_id, host=socket.gethostname(), seconds=seconds)
        earlier = _leases(self._bucket)
        generation = self._wait_for(earlier[-1]) + 1 if earlier else 1
        self.name = f"{_FOLDER}/{generation:09}-{os.urandom(8).hex()}.json"
        self._bucket.write(self.name, [self._terms.model_dump_json().encode()])
        if _leases(self._bucket)[-1:] > [self.name]:  # Another job has started at the same moment.
            raise self._in_use("another host")
        self._bucket.remove(*earlier)

    def renew(self) -> None:
        check_lease(self._bucket, self.name)
        self._terms.renewals += 1
        self._bucket.write(self.name, [self._terms.model_dump_json().encode()])

    def keep_renewing(self, when_lost: Callable[[], None]) -> None:
        """Renew the lease until it is released or lost. This runs in a thread of its own."""
        while not self._released.wait(self._terms.seconds / _RENEWALS):
            try:
                with suppress(StoreError):
                    self.renew()
            except LeaseLostError:
                when_lost()
                return

    def release(self) -> None:
        """Let the next job start at once. If the store is down, the lease runs out by itself."""
        self._terms.released = True
        self._released.set()
        self._bucket.stop_waiting()
        with suppress(StoreError, LeaseLostError):
            self.renew()

    def _wait_for(self, name: str) -> int:
        """Return a lease's generation once it is over. No two hosts' clocks are compared."""
        first = now = self._read(name)
        is_own = bool(first.launch_id) and first.launch_id == self._terms.launch_id
        if not (first.released or is_own):
            log.info(
                f"A job on {first.host} has not released {self._bucket}. Waiting up to "
                f"{first.seconds:g} s to see whether it is alive."
            )
            deadline = time.monotonic() + first.seconds
            while not now.released and time.monotonic() < deadline:
                time.sleep(min(first.seconds / _RENEWALS, 2))
                if (now := self._read(name)) != first and not now.released:
                    raise self._in_use(first.host)
        return int(_NAME.sub(r"\1", name))

    def _read(self, name: str) -> _Terms:
        try:
            return _Terms.model_validate_json(self._bucket.read(name))
        except FileNotFoundError:  # The next holder has removed it.
            raise self._in_use("another host") from None
        except ValidationError:
            raise UserError(
                f"{self._bucket}/{name} is damaged, or a later release wrote it. If no job is "
                "using that run, remove the file."
            ) from None

    def _in_use(self, host: str) -> UserError:
        return UserError(
            f"another job, on {host}, is using {self._bucket}. Stop it, or choose another output."
        )


def check_lease(bucket: Bucket, name: str) -> None:
    """Raise if another lease than `name` holds the run. Any rank may ask."""
    if _leases(bucket)[-1:] not in ([], [name]):
        raise LeaseLostError(
            f"another job has taken over {bucket}, as this one's lease ran out or was removed. "
            "This one has written nothing since."
        )


def _leases(bucket: Bucket) -> list[str]:
    return sorted(filter(_NAME.fullmatch, bucket.listing(_FOLDER)))
