"""What suits this host, this hardware and this model. Nothing here imports torch."""
