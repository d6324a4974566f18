"""Supervised fine-tuning on prefix trees, inside the Trainer of transformers."""
