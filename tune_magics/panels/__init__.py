"""What the user sees: live widgets, and their twins in static HTML and plain text."""
