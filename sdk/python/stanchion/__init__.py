"""Checkpoints and failure handling for programs that run under Stanchion.

job = stanchion.join()
state = job.restore()
if state is None:
    state = initial_state()
    job.reserve(state)
while not finished(state):
    advance(state)
    job.beat()
    if job.checkpoint_due():
        job.checkpoint(state)
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

from . import _native, _values
from ._errors import Error, Failed, Finished, Misfit, NewEpoch, Revoked
from ._group import Group, Message

__all__ = [
    "Error",
    "Failed",
    "Finished",
    "Group",
    "Job",
    "Message",
    "Misfit",
    "NewEpoch",
    "Revoked",
    "join",
]
__version__ = _native.VERSION


def _flush_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        # A stream that is closed, broken, busy or has no flush must not cost the checkpoint.
        with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):
            if stream is not None:
                stream.flush()


class Job(Group):
    """A rank's handle on its job, and the group of all its ranks.

    Only `beat` and `abort` may be called while another call is under way.
    """

    def __init__(self, session: _native.Session) -> None:
        super().__init__(session.world())
        self._session = session
        self._on_migration: Callable[[], object] | None = None

    @property
    def epoch(self) -> int:
        """0 at first. It rises with each recovery."""
        return self._session.epoch

    def beat(self) -> None:
        """Says that the rank is making progress."""
        self._session.beat()

    def checkpoint_due(self) -> bool:
        """True for all ranks at the same call, so all must call it equally often."""
        is_due = self._session.checkpoint_due()
        if self._on_migration is not None and self._session.is_warned():
            self._on_migration()
        return is_due

    def checkpoint(self, state: object) -> None:
        """Copies any picklable value, and returns while the launcher makes it safe.

        All ranks must call it equally often. Arrays and tensors are copied once. Standard output
        and error are flushed first.
        """
        parts = _values.Parts(state)
        _flush_standard_streams()
        self._session.checkpoint(parts.pickle, parts.arrays)

    def reserve(self, state: object) -> None:
        """Readies memory for such a state in the background, to speed up the first checkpoint."""
        self._session.reserve(_values.Parts(state).size())

    def restore(self) -> Any:
        """This rank's state in the checkpoint from which the epoch begins, or None."""
        return self._session.restore(_values.load)

    def request_restart(self, checkpoint: int | None = None) -> None:
        """Has the whole job started again from the checkpoint of this number, or the newest."""
        _flush_standard_streams()
        self._session.request_restart(checkpoint)

    def predict_fault(self, reason: str, within: float | None = None) -> None:
        """Says that this rank's host is about to fail, so that its ranks migrate.

        With the seconds `within` which it will, they restart elsewhere even without a checkpoint.
        """
        self._session.predict_fault(reason, None if within is None else timedelta(seconds=within))

    def on_migration(self, callback: Callable[[], object] | None) -> Callable[[], object] | None:
        """Sets the function that is called before each migration, and returns the previous one.

        It runs at the end of `checkpoint_due`, no later than in the call that says yes.
        """
        previous, self._on_migration = self._on_migration, callback
        return previous

    def on_fault(self, callback: Callable[[int], object] | None) -> Callable[[int], object] | None:
        """Sets the function that is called once for each failed rank, and returns the previous one.

        It runs at the end of the call that learns of the failure, and may use the job.
        """
        return self._session.on_fault(callback)

    def abort(self, code: int = 1, reason: str = "") -> NoReturn:
        """Exits at once, and ends the other ranks as `MPI_Abort` does."""
        try:
            _flush_standard_streams()
        finally:
            self._session.abort(code, reason)


@functools.cache
def join() -> Job:
    """This process's job, which has one rank if there is no launcher. It waits for no other rank."""
    return Job(_native.Session())
