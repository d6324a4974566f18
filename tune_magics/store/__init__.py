"""Run folders on disk, which are the only state."""
