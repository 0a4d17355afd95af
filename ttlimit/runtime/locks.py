"""Locking that is safe across `fork` and `KeyboardInterrupt`."""

from collections.abc import Callable
from functools import wraps
from threading import RLock
from time import sleep
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

from . import fork

if TYPE_CHECKING:
    from _thread import RLock as Lock

Method = TypeVar("Method", bound=Callable[..., object])


class LockOwner(Protocol):
    @property
    def lock(self) -> "Lock": ...


class ForkSafeLockMixin:
    """Provides a reentrant `lock`, which is replaced in a forked child.

    No code sleeps while it holds one, so greenlets can share a lock created before patching.
    """

    def __init__(self) -> None:
        self.lock = RLock()
        fork.register_after_fork(self._replace_lock)

    def _replace_lock(self) -> None:
        self.lock = RLock()


class HotLockMixin(ForkSafeLockMixin):
    """For a lock that is taken millions of times a second, where a lock convoy would form.

    A thread that blocks on a lock wakes up owning it but not the GIL, so the next call blocks too,
    and from then on every call costs a thread switch. So a fast path sets `is_busy` around its
    use of the lock, and calls `yield_to_owner` first if it is set. It is only a hint, and is
    cheaper than a non-blocking `acquire`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_busy = False

    def yield_to_owner(self) -> None:
        for _ in range(100):
            sleep(0)
            if not self.is_busy:
                return


def synchronized(method: Method) -> Method:
    """Run a method, called with positional arguments, while holding `self.lock`.

    On CPython 3.14 a signal can interrupt `with lock:` and leave the lock held. The fast paths
    inline this sequence to save the wrapper's time.
    """

    @wraps(method)
    def call_with_lock(*args: LockOwner) -> object:
        lock = args[0].lock
        try:
            lock.acquire()
            return method(*args)
        finally:
            try:
                lock.release()
            except RuntimeError:  # `acquire` was interrupted
                pass

    return cast(Method, call_with_lock)
