"""Run one `%tune` command."""

from typing import Any

from tune_magics import flags
from tune_magics.api.chatting import CellChat
from tune_magics.magics.cell import with_body
from tune_magics.magics.line import split_words, with_variables
from tune_magics.panels.display import show_unless_shown
from tune_magics.planning.host import current_host
from tune_magics.planning.host_secrets import adopt_secret
from tune_magics.specs.options.chat import ChatOptions

PROGRAM = "%tune"


class Dispatcher:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._chat = CellChat()
        if current_host() == "kaggle":  # On Colab, huggingface_hub looks for itself when it needs a token.
            adopt_secret("HF_TOKEN")

    def run(self, line: str, body: str) -> Any:
        words = split_words(line)
        if text := flags.help_text(PROGRAM, words):
            print(text)
            return None
        command = with_variables(with_body(flags.parse(PROGRAM, words), body), self._shell.user_ns)
        options = command.options(PROGRAM)
        result = (
            self._chat.run(options, self._cell_id())
            if isinstance(options, ChatOptions)
            else command.verb.run(options)
        )
        show_unless_shown(result)
        return result

    def _cell_id(self) -> str | None:
        metadata = getattr(self._shell, "parent_header", {}).get("metadata", {})
        return metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
