"""What a worker is asked to do, in the `job.json` of its folder, and what the smaller jobs hand back."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tune_magics.records.base import Record
from tune_magics.records.examples import LossOn
from tune_magics.records.export import Quant
from tune_magics.records.models import Device, ModelRef, Precision, Tuning
from tune_magics.records.provenance import Classification
from tune_magics.records.remote import Remote
from tune_magics.records.synthesis import Endpoint, Writing

FORMAT_VERSION = 1

Method = str
"""The name of an entry in planning/methods.py."""


class ChatTemplate(Record, frozen=True):
    """One that takes the place of the model's own."""

    name: str
    text: str = ""
    """Jinja. Empty for a template of worker/text/chat_format.py."""

    def __str__(self) -> str:
        return self.name


def _by_name(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


class Formatting(Record, frozen=True):
    """The settings that decide how examples become tokens."""

    add_tokens: tuple[str, ...] = ()
    chat_template: Annotated[ChatTemplate | None, BeforeValidator(_by_name)] = None
    loss_on: LossOn = "answers"
    image_size: int | None = None


class TrainSettings(Formatting, frozen=True):
    """What a run was asked to learn with. The options of `train` describe each field.

    These defaults are part of the stored format, and a run's key leaves them out. Never change one: change
    the option's default.
    """

    method: Method = "sft"
    tuning: Literal["auto", Tuning] = "auto"
    rank: int = 16
    alpha: float | None = None
    dropout: float = 0.0
    targets: tuple[str, ...] = ("all-linear",)
    lr: float | None = None
    epochs: float | None = None
    max_steps: int | None = None
    minutes: float | None = None
    batch_size: int = 16
    seed: int = 0
    precision: Literal["auto", Precision] = "auto"
    patience: int | None = None
    keep: Literal["last", "best"] | None = None
    beta: float | None = None
    margin: float = 0.5
    generations: int = 8
    temperature: float = 1.0
    max_tokens: int | None = None
    regex: str | None = None
    top_k: int = 64
    min_mass: float = 0.9
    rslora: bool = False
    optimizer: str | None = None
    schedule: str | None = None
    warmup: float | None = None
    weight_decay: float | None = None
    clip: float | None = None
    val_every: int | None = None

    @property
    def formatting(self) -> Formatting:
        return Formatting.model_validate(dict(self))

    @property
    def effective_alpha(self) -> float:
        return self.alpha or 2 * self.rank

    @property
    def keeps_best(self) -> bool:
        return self.keep == "best" or (self.keep is None and self.patience is not None)


class Cluster(Record, frozen=True):
    """Where this machine meets the others, in torchrun's terms."""

    nnodes: int = 1
    node_rank: int = 0
    rdzv_endpoint: str | None = None
    rdzv_id: str = "tune"


class StoredRequest(Record, frozen=True):
    format: int = FORMAT_VERSION
    executor: str = "local"
    remote: Remote | None = None

    @property
    def models(self) -> list[ModelRef]:
        """The models that the worker may have to download."""
        return []


class ModelRequest(StoredRequest, frozen=True):
    model: ModelRef
    trust_remote_code: bool

    @property
    def models(self) -> list[ModelRef]:
        return [self.model]


class DoctorRequest(StoredRequest, frozen=True):
    kind: Literal["doctor"] = "doctor"


class SelfTestRequest(StoredRequest, frozen=True):
    kind: Literal["self-test"] = "self-test"


class RewardTrialRequest(StoredRequest, frozen=True):
    kind: Literal["rewards"] = "rewards"
    rewards: dict[str, float]
    regex: str | None
    generations: int = 3


class TokensRequest(ModelRequest, frozen=True):
    kind: Literal["tokens"] = "tokens"
    max_length: int | None
    formatting: Formatting = Formatting()


class Parent(Record, frozen=True):
    """The run that another one continues."""

    id: str
    step: int


class SurveyRequest(ModelRequest, frozen=True):
    kind: Literal["survey"] = "survey"
    max_length: int | None
    method: Method
    strict: bool
    formatting: Formatting = Formatting()


class Teacher(Record, frozen=True):
    model: ModelRef
    run: Parent | None = None


class TrainRequest(ModelRequest, frozen=True):
    kind: Literal["train"] = "train"
    max_length: int | None
    name: str
    settings: TrainSettings
    checkpoint_every: int | None
    strict: bool
    data: str
    data_digest: str
    notices: tuple[str, ...]
    """What the check of the data found."""
    parent: Parent | None = None
    teacher: Teacher | None = None
    rewards: dict[str, float] = {}
    """Each reward's weight, by its name."""
    devices: int = 1
    shard: bool | None = None
    """None: only if the model does not fit otherwise."""
    cluster: Cluster = Cluster()
    probes: tuple[str, ...] | None = None
    mirror: Path | None = None
    report_to: tuple[str, ...] = ()
    license: str | None = None
    classification: Classification | None = None
    asked: dict[str, Any] = {}
    """The options that differ from their defaults. One that cannot be stored, such as a DataFrame, is None."""
    columns: dict[str, str] = {}
    """The column that filled each role. `eval` and `predict` look for the same ones."""
    labelled: bool | None = None
    """Whether the answers are class labels. None in a run from before this was stored."""
    imported: ModelRef | None = None
    """The adapter or model from elsewhere that this run stands for. Such a run took no step here."""

    @property
    def formatting(self) -> Formatting:
        return self.settings.formatting

    @property
    def models(self) -> list[ModelRef]:
        return [self.model, *([self.teacher.model] if self.teacher else [])]


class ImportRequest(StoredRequest, frozen=True):
    kind: Literal["import"] = "import"
    run: Path
    """The folder to make."""
    job: TrainRequest
    """What its job.json will say."""

    @property
    def models(self) -> list[ModelRef]:
        return [self.job.model, *filter(None, [self.job.imported])]


class AnswersRequest(ModelRequest, frozen=True):
    kind: Literal["answers"] = "answers"
    run: Path | None
    """The folder of the run whose weights answer. None: `model` as it is."""
    untrained: bool
    gguf: Path | None
    generate: bool
    max_tokens: int | None
    labels: tuple[str, ...]
    """The labels to score by likelihood."""
    labels_if_quick: bool
    """Leave the labels out if scoring them would take far longer than generating."""
    json_schema: dict[str, Any] | None = None
    """A schema that every generated answer is held to."""
    strength: float = 1.0
    """Below 1, the run's weights are moved back towards those of its base model."""
    endpoint: Endpoint | None = None
    """If given, this answers, with the key in `key_variable`."""
    key_variable: str = ""


class SynthRequest(StoredRequest, frozen=True):
    kind: Literal["synth"] = "synth"
    teacher: Teacher | Endpoint | Path
    """A path is a GGUF."""
    runs: Path
    trust_remote_code: bool
    writing: Writing
    grows: bool
    """True: write new rows like the seeds. False: answer the given prompts."""
    rows: int
    labels: tuple[str, ...]
    """The only answers that count, if the seeds' answers are labels."""
    from_documents: bool = False
    """The given rows are passages, about which the teacher writes questions and answers."""

    @property
    def models(self) -> list[ModelRef]:
        return [self.teacher.model] if isinstance(self.teacher, Teacher) else []


class ExportRequest(StoredRequest, frozen=True):
    kind: Literal["export"] = "export"
    step: int
    quants: tuple[Quant, ...]
    imatrix: bool
    merged: bool
    lora: bool
    converter: Path | None
    web: bool = False
    out: Path | None = None
    """Where to make the export if the run's disk has no room. It is no part of the export's key."""


class DeployRequest(StoredRequest, frozen=True):
    kind: Literal["deploy"] = "deploy"
    gguf: Path
    context: int | None
    gpu_layers: int
    system: str | None
    port: int
    """Of this machine, where the tunnel begins."""


JobRequest = Annotated[
    DoctorRequest
    | SelfTestRequest
    | RewardTrialRequest
    | TokensRequest
    | SurveyRequest
    | TrainRequest
    | ImportRequest
    | AnswersRequest
    | SynthRequest
    | ExportRequest
    | DeployRequest,
    Field(discriminator="kind"),
]


class Answer(Record, frozen=True):
    text: str | None = None
    """The greedy answer. None if none was asked for."""
    stopped: bool = False
    summed_loss: float = 0.0
    """Over the expected answer's tokens, of which there are `loss_tokens`."""
    loss_tokens: int = 0
    likeliest: str | None = None
    """The label with the highest likelihood."""
    confidence: float | None = None
    """That label's share of the likelihood of all labels."""
    skipped: str | None = None
    """Why the row could not be put to the model."""


class Examination(Record, frozen=True):
    """What a worker found when it tried the libraries and the device."""

    import_errors: dict[str, str] = {}
    device: Device | None = None
    device_error: str = ""
    gpus: int = 0
    cuda_build: bool = False
    llama_on_gpu: bool = False
    versions: dict[str, str] = {}


class Check(Record, frozen=True):
    """A line of `doctor`'s report."""

    topic: str
    found: str
    verdict: Literal["ok", "warning", "error"] = "ok"
    """An error stops training. A warning slows it, or rules something out."""
    fix: str = ""


class SelfTestResult(Record, frozen=True):
    checks: list[Check]
