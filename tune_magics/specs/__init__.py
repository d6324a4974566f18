"""Frozen models of everything that crosses a boundary: options, events and reports."""
