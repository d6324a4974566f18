"""`publish`."""

from tune_magics.api.verb import verb
from tune_magics.errors import TuneError
from tune_magics.specs.options.common import Options


@verb(Options)
def publish(options: Options) -> None:
    """Publish."""
    raise TuneError("This verb is not built yet.")
