"""Detects worker processes, where an inherited in-memory limiter would multiply its limit."""

import sys
import threading
from collections.abc import Iterator
from types import FrameType

_POOL_WORKER_FRAMES = {
    ("multiprocessing", "worker"),
    ("concurrent", "_process_worker"),
    ("joblib", "_process_worker"),
    ("loky", "_process_worker"),
    ("billiard", "workloop"),  # Celery
    ("rq", "main_work_horse"),
}
"""The (package, function) pairs that run a pool's tasks on each worker's main thread."""
_CHILD_STARTUP_FRAME = "multiprocessing", "_main"  # under both spawn and forkserver
_CHILD_RUN_FRAME = "multiprocessing", "_bootstrap"
_CHILD_FRAMES = {*_POOL_WORKER_FRAMES, _CHILD_RUN_FRAME, _CHILD_STARTUP_FRAME} - {
    ("multiprocessing", "worker")  # which also runs the threads of a ThreadPool
}

INHERITED_LIMITER_MESSAGE = (
    "this limiter is a copy in a worker process, so each worker admits the whole limit: pass "
    "name= to share one quota across the machine, or store='memory://' to count in each process"
)


def _walk_stack(frame: FrameType | None) -> Iterator[tuple[str, str]]:
    """Yield the package and function of each frame, innermost first."""
    while frame:
        package, _, _ = str(frame.f_globals.get("__name__")).partition(".")
        yield package, frame.f_code.co_name
        frame = frame.f_back


def is_importing_in_child() -> bool:
    """Return whether this is a child process that is running a module's top-level code."""
    is_importing = False
    for package, function in _walk_stack(sys._getframe()):
        if (package, function) in _CHILD_FRAMES:
            return is_importing
        is_importing |= function == "<module>"
    return False


def is_pool_worker() -> bool | None:
    """Return None if it is not yet known, in a child that is importing its main module."""
    main_frame = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = set(_walk_stack(main_frame or sys._getframe()))
    if frames & _POOL_WORKER_FRAMES:
        return True
    is_starting = _CHILD_STARTUP_FRAME in frames and _CHILD_RUN_FRAME not in frames
    return None if is_starting else False
