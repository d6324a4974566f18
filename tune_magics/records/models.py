"""Which model is meant, how a conversation is put to it, and the settings chosen for it and the hardware."""

from typing import Literal

from tune_magics.records.base import Record

Tuning = Literal["lora", "qlora", "dora", "full"]
Precision = Literal["bf16", "fp16", "fp32"]


class ModelRef(Record, frozen=True):
    name: str
    """A hub id, or the absolute path of a folder."""
    revision: str
    """The hub commit, or a fingerprint of the folder's files."""
    local: bool

    @property
    def public_name(self) -> str:
        """The name without the user's private path, for anything that may be shared."""
        return self.name.replace("\\", "/").rsplit("/", 1)[-1] if self.local else self.name


class ImageFormat(Record, frozen=True):
    """How images are resized and cut into tokens."""

    projector: str
    """The name of an entry in base_models/vision.py."""
    size: int
    """What `--image-size` came to."""
    cell: int
    """The pixels along one token's side."""
    tile: int = 0
    """The side of the squares that go through the tower one by one. 0: an image goes through whole."""


class ChatFormat(Record, frozen=True):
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
    images: ImageFormat | None = None
    """None: the rows had no images."""


class Device(Record, frozen=True):
    kind: Literal["cuda", "mps", "cpu"]
    name: str
    memory_bytes: int
    native_bf16: bool
    flops: dict[Precision, float] = {}
    """Operations per second, timed on a large matrix product. Only an estimate needs it."""
    bandwidth: float = 0.0
    """Bytes of its memory that it reads and writes in a second."""


class ModelShape(Record, frozen=True):
    model_type: str
    parameters: int
    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    context: int
    attention_width: int
    """Heads times their size."""
    key_width: int
    """Key heads times their size. There may be fewer than query heads."""
    linears: dict[str, tuple[int, int, int]]
    """The layers that can take an adapter, by name: inputs, outputs, and how many there are. A name
    that layers of several sizes have is there once for each, the later ones followed by a space and their size."""
    packable: bool
    experts: dict[str, tuple[int, int, int]] = {}
    """The same for the experts' matrices, of which each expert of each layer counts as one."""
    expert_share: float = 1.0
    """Of the experts, those that one token passes through."""
    other_width: int = 0
    """What a layer keeps of each token for its experts, convolutions and recurrent parts."""
    other_linears: int = 0
    """The weights of the linear layers that take no adapter, such as those for images and sound."""
    per_layer_embeddings: int = 0
    """The weights of a second embedding, which stay in 16 bits at any precision."""

    @property
    def linear_parameters(self) -> int:
        return sum(inputs * outputs * count for inputs, outputs, count in self.linears.values())

    @property
    def expert_parameters(self) -> int:
        return sum(inputs * outputs * count for inputs, outputs, count in self.experts.values())

    @property
    def body(self) -> float:
        """The weights that one token is multiplied by, without the head."""
        return self.linear_parameters + self.expert_share * self.expert_parameters


class RowSizes(Record, frozen=True):
    """A dataset in one model's tokens. The means are over rows."""

    train_rows: int
    val_rows: int
    max_length: int
    longest: int
    tokens: float
    targets: float
    """Tokens that get loss."""
    longest_answer: int
    shared: float
    """Tokens that a row has in common with the others in its step."""
    attended: float
    """Pairs of a token and an earlier one."""
    repeated: float = 0.0
    """Tokens that the two answers of a pair have in common. `shared` does not count them again."""
    tower_operations: float = 0.0
    """What it takes to compute the features of all images, once."""


class Survey(Record, frozen=True):
    """All that an estimate needs, found without the model's weights."""

    device: Device
    shape: ModelShape
    rows: RowSizes


class TrainPlan(Record, frozen=True):
    """Every setting of a run, with nothing left on auto."""

    device: Device
    tuning: Tuning
    precision: Precision
    lr: float
    steps: int | None
    """None: only the clock ends the run."""
    max_length: int
    token_budget: int
    """Distinct tokens in one forward pass. A step that has more takes several passes."""
    checkpointing: bool
    train_rows: int
    val_rows: int
    devices: int = 1
    shards: int = 1
    """Among how many processes, on all machines, the layers' weights are divided."""
    # A plan that the first release stored has none of these, so their defaults must stay what it trained with.
    optimizer: str = "adamw"
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    clip: float = 1.0
    schedule: str = "linear"
    warmup: float | None = None
    """A share below 1, else steps. None: the short ramp of worker/train/schedule.py."""
    watches_overfitting: bool = False
    """The run may end early, and with earlier weights, once the held-out rows clearly get worse."""
    seconds: float | None = None
    """What the whole run was expected to take before its first step."""
    image_size: int | None = None
