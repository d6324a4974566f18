from typing import Any

from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand

from tune_magics import flags
from tune_magics.api.chatting import CellChat
from tune_magics.magics.cell import with_body
from tune_magics.magics.completion import complete
from tune_magics.magics.line import split_words, with_variables
from tune_magics.panels.display import show_unless_shown
from tune_magics.specs.options import ChatOptions
from tune_magics.specs.validation import validate

PROGRAM = "%tune"


@magics_class
class TuneMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._chat = CellChat()

    @no_var_expand  # IPython would fill in {braces} and $words inside a system prompt.
    @line_cell_magic
    def tune(self, line: str, cell: str | None = None) -> Any:
        """Fine-tune a language model. `%tune --help` lists the verbs, and `%tune VERB --help` their options."""
        words = split_words(line)
        if text := flags.help_text(PROGRAM, words):
            print(text)
            return None
        command = with_variables(with_body(flags.parse(PROGRAM, words), cell or ""), self.shell.user_ns)
        verb = command.verb
        options = validate(
            f"{PROGRAM} {verb.name}", verb.options, command.values, as_flags=True, mistakes=command.mistakes
        )
        result = (
            self._chat.run(options, self._cell_id())
            if isinstance(options, ChatOptions)
            else verb.run(options)
        )
        show_unless_shown(result)
        return result

    def _cell_id(self) -> str | None:
        metadata = getattr(self.shell, "parent_header", {}).get("metadata", {})
        return metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")


def register(shell: Any) -> None:
    shell.register_magics(TuneMagics)
    shell.set_hook("complete_command", complete, re_key=r"(?:[^=]*=\s*)?%%?tune\b")
