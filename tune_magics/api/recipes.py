"""`recipe`."""

from tune_magics.api.verb import verb
from tune_magics.errors import TuneError
from tune_magics.specs.options.common import Options


@verb(Options)
def recipe(options: Options) -> None:
    """Recipe."""
    raise TuneError("This verb is not built yet.")
