"""`config`."""

from tune_magics.api.verb import verb
from tune_magics.errors import TuneError
from tune_magics.specs.options.common import Options


@verb(Options)
def config(options: Options) -> None:
    """Config."""
    raise TuneError("This verb is not built yet.")
