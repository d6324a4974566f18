"""Images in transformers: their features, and their way into the text model."""
