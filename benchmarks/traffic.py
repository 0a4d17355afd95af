"""Call sequences. Each `make_*_calls` function returns `count` (key, cost) pairs."""

import itertools
import random


def generate_user_keys(count):
    return (f"user:{index}" for index in range(count))


def make_single_key_calls(count):
    return [("user:0", 1)] * count


def make_unique_key_calls(count):
    return [(key, 1) for key in generate_user_keys(count)]


def make_skewed_calls(count):
    """Return calls on 1,000 keys with a Zipf distribution: the key of rank n has weight 1/n.

    Every key occurs at least once if `count` is 1,000 or more.
    """
    rng, keys = random.Random(0), list(generate_user_keys(min(count, 1000)))
    weights = [1 / rank for rank in range(1, len(keys) + 1)]
    sampled_keys = keys + rng.choices(keys, weights, k=count - len(keys))
    return _shuffle_calls([(key, 1) for key in sampled_keys])


def make_mostly_unique_key_calls(count):
    """Return calls of which 90% are the first for their key."""
    repeat_count = count // 10
    return _shuffle_calls(
        make_unique_key_calls(count - repeat_count) + make_unique_key_calls(repeat_count)
    )


def make_mixed_cost_calls(count):
    costs = itertools.cycle([1, 1, 1, 2, 5, 20])
    return [(key, next(costs)) for key, _ in make_skewed_calls(count)]


def make_repeated_key_factory(calls_per_key):
    """Return a factory of shuffled calls in which each key occurs `calls_per_key` times."""
    return lambda count: _shuffle_calls(
        make_unique_key_calls(count // calls_per_key) * calls_per_key
    )


def _shuffle_calls(calls):
    random.Random(0).shuffle(calls)
    return calls
