"""Read the text of `--remote` and `--to`: a place, and then settings after commas."""

import re
from dataclasses import dataclass, field

from tune_magics.errors import TuneError, did_you_mean
from tune_magics.records.provenance import Classification

_WORD, _DURATION = r"\w[\w.+-]*", r"(\d{1,4}(\.\d+)?[mhd]|\d{1,3}:\d\d:\d\d)"
# Each setting's pattern, and an example. No value can be taken for an option, or mean anything to a shell.
SETTINGS = {
    "python": (r"(~/)?[\w./][\w./+-]*", "~/venv/bin/python"),
    "time": (_DURATION, "90m"),
    "partition": (_WORD, "gpu"),
    "gpus": (rf"({_WORD}:)?\d{{1,3}}", "a100:2"),
    "cpus": (r"[1-9]\d{0,3}", "8"),
    "mem": (r"\d{1,7}[MGT]", "64G"),
    "account": (_WORD, "lab"),
    "qos": (_WORD, "normal"),
    "constraint": (_WORD, "a100"),
    "image": (r"\w[\w./:@-]*", "python:3.12"),
    "idle": (_DURATION, "15m"),
    "region": (r"us|eu", "eu"),
}
KINDS = {
    "ssh": ("python", "time"),
    "slurm": ("python", "time", "partition", "gpus", "cpus", "mem", "account", "qos", "constraint"),
    "hf-jobs": ("time", "image"),
    "kaggle": ("time",),
    "hf-endpoint": ("idle", "region"),
}
THIRD_PARTIES = {"hf-jobs": "Hugging Face", "hf-endpoint": "Hugging Face", "kaggle": "Kaggle"}
FOR_JOBS = {
    "ssh": "ssh://HOST",
    "slurm": "slurm://HOST (slurm: on the cluster itself)",
    "hf-jobs": "hf-jobs:FLAVOR",
    "kaggle": "kaggle",
}
FOR_SERVING = {"ssh": "ssh://HOST", "hf-endpoint": "hf-endpoint"}
_LOGIN = re.compile(
    r"//((?P<user>\w[\w.@+-]*)@)?(?P<host>\w[\w.-]*|\[[\da-fA-F:]+\])(:(?P<port>\d{1,5}))?(?P<folder>/.*)?"
)


@dataclass(frozen=True)
class Target:
    text: str
    kind: str
    hardware: str = ""
    user: str | None = None
    host: str | None = None
    port: str | None = None
    folder: str = "~/.cache/tune-magics"
    settings: dict[str, str] = field(default_factory=dict)

    @property
    def place(self) -> str:
        """For messages."""
        if self.kind == "slurm":
            return f"Slurm on {self.host}" if self.host else "Slurm"
        return self.host or f"{THIRD_PARTIES[self.kind]}{f' ({self.hardware})' * bool(self.hardware)}"

    @property
    def has_gpu(self) -> bool:
        """A guess, for choosing a default model."""
        return not self.hardware.startswith("cpu") and self.settings.get("gpus") != "0"

    def seconds(self, setting: str = "time") -> float | None:
        text = self.settings.get(setting)
        if text and ":" in text:
            return sum(int(part) * unit for part, unit in zip(text.split(":"), (3600, 60, 1), strict=True))
        return float(text[:-1]) * {"m": 60, "h": 3600, "d": 86400}[text[-1]] if text else None

    def require_allowed(self, classification: Classification | None) -> None:
        if self.kind in THIRD_PARTIES and classification in ("confidential", "restricted"):
            raise TuneError(
                f"The data is {classification}, so neither it nor a model that learned it goes to "
                f"{THIRD_PARTIES[self.kind]}. Nothing was sent.",
                "Use a machine of your own: ssh://HOST.",
            )


def parse_target(text: str, allowed: dict[str, str] | None = None) -> Target:
    """No message quotes the place, where someone may have typed a password."""
    place, *pairs = text.strip().split(",")
    kind, _, rest = place.partition(":")
    if kind not in (KINDS if allowed is None else allowed):
        raise TuneError(
            f"That is no kind of target.{did_you_mean(kind, allowed or KINDS)}",
            f"Give one of: {', '.join((allowed or FOR_JOBS).values())}.",
        )
    settings = dict(_setting(kind, pair) for pair in pairs)
    if len(settings) < len(pairs):
        raise TuneError("The target gives a setting twice.", "Keep one of them.")
    target = Target(text.strip(), kind, settings=settings, **_where(kind, rest))
    if any(name in settings and (target.seconds(name) or 0) < 60 for name in ("time", "idle")):
        raise TuneError("The target's time is under a minute.", "Give a longer one, such as 90m or 2h.")
    return target


def _where(kind: str, text: str) -> dict[str, str]:
    if kind == "ssh" or (kind == "slurm" and text.startswith("//")):
        if not (login := _LOGIN.fullmatch(text)) or not text.isprintable():
            raise TuneError(
                f"The target should be {kind}://HOST, or in full {kind}://USER@HOST:PORT/FOLDER.",
                "HOST may be a name from your ssh config. A password cannot be given: use a key.",
            )
        found = {name: part for name, part in login.groupdict().items() if part and part != "/"}
        found["host"] = found["host"].strip("[]")
        return found | ({"folder": found["folder"][1:]} if found.get("folder", "").startswith("/~") else {})
    if kind == "slurm" and re.fullmatch(r"([/~].*)?", text):
        return {"folder": text} if text else {}
    if kind.startswith("hf-") and re.fullmatch(_WORD, text):
        return {"hardware": text}
    if text or kind == "hf-jobs":
        example = {"hf-jobs": "hf-jobs:t4-small,time=2h", "slurm": "slurm:,partition=gpu"}.get(kind, kind)
        raise TuneError(f"The target is not one that {kind} takes.", f"Write it as in {example}.")
    return {}


def _setting(kind: str, pair: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in pair.partition("="))
    if name not in KINDS[kind]:
        raise TuneError(
            f"The target has a setting that {kind} lacks.{did_you_mean(name, KINDS[kind])}",
            f"After commas it takes: {', '.join(f'{own}={SETTINGS[own][1]}' for own in KINDS[kind])}.",
        )
    if not re.fullmatch(SETTINGS[name][0], value, re.ASCII):
        raise TuneError(f"The target's {name} cannot be read.", f"Write it as in {name}={SETTINGS[name][1]}.")
    return name, value
