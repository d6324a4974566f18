"""Python's collector, set for a process that imports millions of long-lived objects."""

import gc


def collect_seldom() -> None:
    """At its usual rate, it takes a quarter of the time that torch and transformers need to load."""
    gc.set_threshold(50_000, 20, 20)
