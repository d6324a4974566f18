"""The names, versions and stages of runs."""

from tune_magics.store.runs import RunFolder


def register(run: RunFolder) -> None:
    """Called at every `train`, under the lock that guards the creation of runs."""
