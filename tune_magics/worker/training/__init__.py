"""The path that every training method shares, inside the Trainer of transformers."""
