"""Fork safety. A child process inherits locks, queues and sockets, but not their threads."""

import os
from collections.abc import Callable
from functools import partial
from os import getpid
from types import MethodType
from typing import Generic, TypeVar, cast
from weakref import ref

T = TypeVar("T")

_after_fork_methods: dict[object, tuple[ref[object], Callable[[object], object]]] = {}


def register_fork_hooks(**hooks: Callable[[], object]) -> None:
    """Call `os.register_at_fork`, on the platforms that have it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def register_after_fork(method: Callable[[], object]) -> None:
    """Call the bound `method` in every forked child, without keeping its object alive."""
    token, bound_method = object(), cast(MethodType, method)
    owner_reference = ref(bound_method.__self__, partial(_after_fork_methods.pop, token))
    _after_fork_methods[token] = owner_reference, bound_method.__func__


def _call_after_fork_methods() -> None:
    for owner_reference, function in list(_after_fork_methods.values()):
        if (owner := owner_reference()) is not None:
            function(owner)


register_fork_hooks(after_in_child=_call_after_fork_methods)


class ProcessLocal(Generic[T]):
    """One value for each process, as `threading.local` holds one for each thread.

    It compares process ids, because a fork made in C, such as uWSGI's, runs no fork hook.
    """

    def __init__(self, factory: Callable[[], T]) -> None:
        """Threads may call `factory` concurrently; only one result is kept."""
        self._factory = factory
        self._values_by_process_id: dict[int, T] = {}
        register_after_fork(self._discard_values)

    def get(self) -> T:
        try:
            return self._values_by_process_id[getpid()]
        except KeyError:
            value = self._values_by_process_id.setdefault(getpid(), self._factory())
            self._values_by_process_id = {getpid(): value}  # discards the parent's value
            return value

    def _discard_values(self) -> None:
        self._values_by_process_id = {}
