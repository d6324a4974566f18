"""Send a job to another machine, follow it there, and bring its results back."""
