"""The verbs, and the objects that they return."""
