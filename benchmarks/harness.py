"""Timing: a source line compiled into a loop, and interleaved sampling of several candidates.

A *sampler* is a function that makes calls, checks their results and returns the seconds per call.
A *candidate* is a function that performs the untimed setup and returns a sampler.
"""

import gc
import time
from statistics import median

TTLIMIT_NAME = "ttlimit"

_LOOP_TEMPLATE = """
{define} loop(calls):
    rejected_count = 0
    for {variables} in calls:
        {statement}
    return rejected_count
"""


def compile_loop(source_line, global_names, variables="key, cost"):
    """Return a function that executes `source_line` for each call and returns the rejected count.

    `source_line` is an expression that is true if the call is allowed, or a `with` statement.
    It is inlined in the loop, so that the measurement includes no wrapper function.
    """
    is_async = "await " in source_line or source_line.startswith("async ")
    is_block = source_line.startswith(("with ", "async with "))
    source = _LOOP_TEMPLATE.format(
        define="async def" if is_async else "def",
        variables=variables,
        statement=source_line if is_block else f"if not ({source_line}): rejected_count += 1",
    )
    namespace = dict(global_names)
    exec(source, namespace)
    return namespace["loop"]


def measure_seconds(function, clock=time.perf_counter):
    start = clock()
    function()
    return clock() - start


def measure_per_call(loop, calls, expected_rejections=0):
    """Return the seconds per call. `loop` must reject exactly `expected_rejections` of `calls`."""
    start = time.perf_counter()
    rejected_count = loop(calls)
    elapsed_seconds = time.perf_counter() - start
    assert rejected_count == expected_rejections, (
        f"rejected {rejected_count} of {len(calls)} calls, expected {expected_rejections}"
    )
    return elapsed_seconds / len(calls)


def make_candidate_without_setup(sampler):
    """Return a candidate that uses the same `sampler` in every round."""
    return lambda: sampler


def run_interleaved(benchmark, candidates, round_count):
    """Sample each candidate once per round, and return the median of each by name.

    Interleaving exposes all candidates to the same noise. pytest-benchmark's statistics cover the
    first candidate's whole samples; its `extra_info` holds every candidate's seconds per call.
    """
    first_name, *other_names = candidates
    samples = {name: [] for name in candidates}

    def prepare_sampler(name):
        gc.collect()  # exclude the previous sample's garbage from this sample
        return candidates[name]()

    def record_sample(name, sampler):
        try:
            samples[name].append(sampler())
        except AssertionError as error:
            error.add_note(f"while sampling candidate={name!r}")
            raise

    def sample_other_candidates():
        for name in other_names:
            record_sample(name, prepare_sampler(name))
        return (first_name, prepare_sampler(first_name)), {}

    # Freezing excludes pytest's objects and the inputs from garbage collection during samples.
    gc.collect()
    gc.freeze()
    try:
        benchmark.pedantic(record_sample, setup=sample_other_candidates, rounds=round_count)
    finally:
        gc.unfreeze()
    medians = {name: median(values) for name, values in samples.items()}
    benchmark.extra_info.update(medians)
    return medians
