"""Unrelated faults that one port could have together."""

PAIRS = [
    ("grows inside step", "zeroes skipped gradients"),
    ("floor at 1", "misses NaN"),
    ("floor at 1", "ignores the backoff factor"),
    ("renames saved keys", "grows one step late"),
    ("misses -inf", "first group only"),
    ("forgives the first overflow", "takes a second step"),
    ("grows to infinity", "float backoff factor"),
    ("ignores strides", "misses the tail after full vectors"),
    ("stale reciprocal after a load", "load ends the iteration"),
    ("one overflow flag", "never clears the cache"),
    ("dtype is not restored", "swallows exceptions"),
    ("saves tracker 0", "ceiling at 2^24"),
]
