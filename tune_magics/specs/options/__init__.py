"""Every verb's options, declared once.

The Python signatures, the flags, the YAML keys, help, completion and docs/reference.md all come from
these models. A verb's first `kw_only=False` field is the word that follows it on a command line.
"""
