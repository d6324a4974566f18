"""Start, follow and stop workers."""
