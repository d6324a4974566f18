"""What `%load_ext` registers. It imports the rest of the package only at the first command."""

from typing import Any

from IPython.core.error import TryNext
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand


@magics_class
class TuneMagics(Magics):
    _dispatcher: Any = None

    @no_var_expand  # IPython would fill in {braces} and $words inside a system prompt.
    @line_cell_magic
    def tune(self, line: str, cell: str | None = None) -> Any:
        """Fine-tune a language model. `%tune --help` lists the verbs, and `%tune VERB --help` their options."""
        from tune_magics.magics.dispatch import Dispatcher

        self._dispatcher = self._dispatcher or Dispatcher(self.shell)
        return self._dispatcher.run(line, cell or "")


def complete(shell: Any, event: Any) -> list[str]:
    from tune_magics.magics.completion import candidates

    if found := candidates(event.text_until_cursor):
        return found
    raise TryNext  # On to IPython's own completion of files and variables.


def register(shell: Any) -> None:
    shell.register_magics(TuneMagics)
    shell.set_hook("complete_command", complete, re_key=r"(?:[^=]*=\s*)?%%?tune\b")
