"""What every step records about its own making, and what it inherits from the steps before it."""

import importlib.metadata
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import get_args

from tune_magics.specs.export import Classification


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def versions_of(*packages: str) -> dict[str, str]:
    """Of this package, and of those of `packages` that are installed."""
    versions = {}
    for package in ("tune-magics", *packages):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def strictest(classifications: Iterable[Classification | None]) -> Classification | None:
    return max(filter(None, classifications), key=get_args(Classification).index, default=None)
