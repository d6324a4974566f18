"""`%tune` and `%%tune`: parse and dispatch, nothing else."""
