"""Which model is meant, and how a conversation is put to it."""

from tune_magics.specs.base import Spec


class ModelRef(Spec, frozen=True):
    name: str
    """A hub id, or the absolute path of a folder."""
    revision: str
    """The hub commit, or a fingerprint of the folder's files."""
    local: bool

    @property
    def public_name(self) -> str:
        """The name without the user's private path, for anything that may be shared."""
        return self.name.replace("\\", "/").rsplit("/", 1)[-1] if self.local else self.name


class ChatFormat(Spec, frozen=True):
    """The prompt format of training, which every export and chat repeats."""

    template: str
    """Jinja that needs no arguments but `messages`, `tools`, `add_generation_prompt` and the two tokens
    below. Dates are pinned in it, and it supplies `system` and `thinking` when the caller does not."""
    system: str | None = None
    """The system prompt that every training row had."""
    thinking: bool | None = None
    """Whether answers open with reasoning. None: the template has no such switch."""
    bos_token: str = ""
    eos_token: str = ""
    adds_bos: bool = False
    """Whether the tokenizer puts BOS before plain text. A rendered template is always encoded without that."""
    stop_tokens: tuple[str, ...]
    """The trained turn terminator first, then any other token that ends an answer."""
