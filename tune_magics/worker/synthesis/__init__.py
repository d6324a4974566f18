"""Have a teacher write a dataset."""
