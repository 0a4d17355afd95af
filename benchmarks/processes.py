"""Forked processes with a synchronized start."""

import multiprocessing


def run_in_processes(prepare, process_count, timeout_seconds=60):
    """Run a task in each of `process_count` processes, and return the results.

    Each process calls `prepare` to create its task, and waits at a barrier before calling it.
    """
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(process_count), context.Queue()

    def run_child():
        try:
            task = prepare()
            barrier.wait(timeout_seconds)
            result = task()
            # Process teardown would take CPU time from tasks that are still being measured.
            barrier.wait(timeout_seconds)
            results.put(result)
        except Exception as error:
            results.put(error)

    def get_next_result():
        result = results.get(timeout=timeout_seconds)
        if isinstance(result, Exception):
            raise result
        return result

    children = [context.Process(target=run_child) for _ in range(process_count)]
    for child in children:
        child.start()
    try:
        return [get_next_result() for _ in children]
    finally:
        for child in children:
            child.kill()
        for child in children:
            child.join()
