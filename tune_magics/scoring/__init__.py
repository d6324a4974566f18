"""Metrics, their intervals, and gates. Nothing here needs a model."""
