"""`doctor`."""

from tune_magics.api.verb import verb
from tune_magics.errors import TuneError
from tune_magics.specs.options.common import Options


@verb(Options)
def doctor(options: Options) -> None:
    """Doctor."""
    raise TuneError("This verb is not built yet.")
