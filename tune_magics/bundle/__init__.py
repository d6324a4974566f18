"""The files that travel with a GGUF: Modelfile, install scripts, model card and checksums."""

from tune_magics.bundle.writer import write_bundle

__all__ = ["write_bundle"]
