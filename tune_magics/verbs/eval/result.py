"""What `eval` returns and shows: scores, a verdict in words, the labels that get confused, and the rows."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tune_magics import units
from tune_magics.data.images import thumbnail
from tune_magics.data.sensitive import mask
from tune_magics.display.markup import fragment, present
from tune_magics.display.slots import Displayed, display_mode
from tune_magics.errors import TuneError, writing_to
from tune_magics.records.images import Image
from tune_magics.records.provenance import EvalProvenance
from tune_magics.scoring.comparisons import as_label
from tune_magics.scoring.gates import Gate
from tune_magics.scoring.metrics import GENERAL_METRICS, OF_EXPECTED_TEXT, OF_EXPECTED_TOKENS
from tune_magics.scoring.scorecard import Interval, Score, Scorecard, require_table_name, write_table
from tune_magics.scoring.word_counts import Neighbours
from tune_magics.store.files import replacing, write_atomically
from tune_magics.store.folders import evaluations_home, evaluations_of
from tune_magics.store.outputs import write_output
from tune_magics.store.runs import RunFolder, cache_key
from tune_magics.verbs.answering import Training
from tune_magics.verbs.eval.baselines import TITLES

MATRIX_LABELS = 12
SHOWN_PAIRS = 5
SHOWN_SAMPLES = 5
NEAREST_ROWS = 3
LOWER_IS_BETTER = [
    name
    for name, metric in (OF_EXPECTED_TEXT | OF_EXPECTED_TOKENS | GENERAL_METRICS).items()
    if metric.lower_is_better
]
NO_LABEL = "(no label)"


@dataclass(frozen=True)
class EvalView:
    title: str
    source: str
    card: Scorecard
    general: Scorecard
    training: Training
    notices: list[str]
    labels: tuple[str, ...] = ()
    gates: Sequence[Gate] = ()
    baselines: dict[str, Score] = field(default_factory=dict)
    """The model's accuracy, with each baseline in its base's place."""
    against: str | None = None
    """The model that stands in the base model's place."""
    judge: tuple[str, str] | None = None
    """Its name and its rubric."""

    @property
    def estimates(self) -> dict[str, Interval]:
        return self.card.estimates | self.general.estimates

    @property
    def gate_results(self) -> list[tuple[str, str, bool]]:
        values = {key: estimate.value for key, estimate in self.estimates.items()}
        return [(gate.text, gate.value_in_words(values), gate.passes(values)) for gate in self.gates]


class Evaluation(Displayed):
    """The scores of one model, beside those of its base model."""

    def __init__(
        self, view: EvalView, overlap: int, provenance: EvalProvenance, cached: bool, inputs: Sequence[Path]
    ) -> None:
        self._view, self._inputs = view, inputs
        estimates = view.estimates
        self.metrics = {key: estimate.value for key, estimate in estimates.items()}
        """Each metric as `NAME`, `base.NAME` and `delta.NAME`."""
        self.intervals = {key: (estimate.low, estimate.high) for key, estimate in estimates.items()}
        """The 95% interval of each entry of `metrics`."""
        self.rows = view.card.rows
        """A dict for each row: its prompt, the expected answer, both models' answers, and their scores."""
        self.baselines = {name: score.base.value for name, score in view.baselines.items() if score.base}
        """For a label task: the accuracy of `commonest_label` and of `word_counts`."""
        self.overlap = overlap
        """How many rows of the data also occur in the training data."""
        self.cached = cached
        """Whether every answer was already stored, so that nothing was generated."""
        self.provenance = provenance.model_dump(mode="json")
        """What was scored, on which rows, how and when. The run's own provenance is under `run`."""
        key = cache_key(provenance.model_dump(exclude={"created"}), self.metrics)
        self.path = evaluations_home() / key / "rows.jsonl"
        """The saved rows. metrics.json and provenance.json are beside them."""

    def to_frame(self) -> Any:
        """The rows as a pandas DataFrame."""
        return as_frame(self.rows)

    def save(self, path: str | Path) -> Path:
        """Write the rows as JSONL, or as CSV in which no cell can become a formula."""
        path = Path(path).expanduser()
        require_table_name(path)
        write = partial(write_table, self.rows, as_csv=path.suffix.lower() == ".csv")
        for notice in write_output(path, "eval", write, self._inputs):
            print(notice, file=sys.stderr)
        return path

    def __repr__(self) -> str:
        shown = ", ".join(f"{name} {self.metrics[name]:.3f}" for name in list(self._view.card.scores)[:3])
        return f"<Evaluation of {self._view.title}: {shown}>"

    def _show(self) -> None:
        show_evaluation(self._view, self.path)


def as_frame(rows: list[dict[str, Any]]) -> Any:
    try:
        import pandas
    except ImportError:
        raise TuneError("to_frame needs pandas.", "Run %pip install pandas, or use .rows.") from None
    return pandas.DataFrame(rows)


def store_evaluation(result: Evaluation, view: EvalView) -> None:
    summary = {
        "metrics": result.metrics,
        "intervals": result.intervals,
        "overlap": result.overlap,
        "baselines": result.baselines,
        "p_values": {name: score.p_value for name, score in (view.card.scores | view.general.scores).items()},
    }
    with writing_to(result.path):
        with replacing(result.path) as scratch:
            write_table(result.rows, scratch, as_csv=False)
        for name, content in (("metrics.json", summary), ("provenance.json", result.provenance)):
            write_atomically(result.path.with_name(name), json.dumps(content, indent=1, ensure_ascii=False))


class StoredEvaluation:
    def __init__(self, folder: Path, provenance: EvalProvenance) -> None:
        self.provenance, self.rows_file = provenance, folder / "rows.jsonl"
        self._summary = json.loads((folder / "metrics.json").read_bytes())
        self.names: list[str] = [name for name in self._summary["metrics"] if "." not in name]
        self.overlap: int = self._summary["overlap"]
        self.baselines: dict[str, float] = self._summary.get("baselines", {})
        options = provenance.options
        self.judging = (options["judge"], options["rubric"]) if "judge" in options else None

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        with self.rows_file.open("rb") as lines:
            return list(map(json.loads, lines))

    @property
    def card(self) -> Scorecard:
        def interval(key: str) -> Interval:
            return Interval(self._summary["metrics"][key], *self._summary["intervals"][key])

        def score(name: str) -> Score:
            if f"delta.{name}" not in self._summary["metrics"]:
                return Score(interval(name), lower_is_better=name in LOWER_IS_BETTER)
            p_value = self._summary.get("p_values", {}).get(name)
            own, base, delta = (interval(prefix + name) for prefix in ("", "base.", "delta."))
            return Score(own, base, delta, p_value, name in LOWER_IS_BETTER)

        return Scorecard({name: score(name) for name in self.names}, self.rows)


def stored_evaluations(run: RunFolder) -> list[StoredEvaluation]:
    """Those of the run's present weights and of their exports, the latest first."""
    evaluations = []
    for folder, provenance in evaluations_of(run.id):
        if (
            provenance.run
            and provenance.run.steps == run.history.saved_step
            and (folder / "rows.jsonl").exists()
        ):
            with suppress(OSError, ValueError, KeyError):
                evaluations.append(StoredEvaluation(folder, provenance))
    return evaluations


def row_parts(row: dict[str, Any], against: str | None) -> list[tuple[str, str]]:
    """What is shown of a row, each part after its label."""
    own = "tuned" if "base.answer" in row and not against else "answer"
    named = [
        ("prompt", "prompt"),
        ("expected", "expected"),
        ("other" if against else "base", "base.answer"),
        (own, "answer"),
    ]
    shown = [(label, row[key]) for label, key in named if row.get(key) is not None]
    if "likeliest" in row:
        shown.append(("likeliest", f"{row['likeliest']} ({row['confidence']:.0%})"))
    for key, reason in row.items():
        if reason and key.endswith("_reason") and not key.startswith("base."):
            score = row.get(name := key.removesuffix("_reason"))
            shown.append((name, reason if score is None else f"{score:.2f}  {reason}"))
    return [(label, mask(text)) for label, text in shown]


def show_evaluation(view: EvalView, saved: Path) -> None:
    rows = [*view.card.rows, *view.general.rows]
    grouped = groups(view.card)
    browsable = display_mode() == "widget"
    has_scores = any(name != "stops" for name in view.card.scores)
    sampled = [] if browsable or (has_scores and not view.judge) else view.card.rows[:SHOWN_SAMPLES]
    present(
        "eval",
        "eval",
        view=view,
        sentence=sentence(view.card) if has_scores else "",
        changes=[(title, len(indices)) for title, indices in grouped.items() if indices],
        confusion=confusion(view.card.rows, view.labels),
        samples=[row_parts(row, view.against) for row in sampled],
        baseline_titles=TITLES,
        saved=saved,
    )
    if not browsable:
        return
    from tune_magics.display.widgets import show_rows

    trained = view.training.cases
    neighbours, metric = Neighbours([case.prompt for case in trained]), _row_metric(view.card)

    def row_html(index: int) -> str:
        row = rows[index]
        images = [Image(digest, 0, 0) for digest in row.get("images", "").split()]
        is_wrong = (
            not images and metric not in LOWER_IS_BETTER and row.get(metric) is not None and row[metric] < 0.5
        )
        nearest = (
            [trained[place] for place in neighbours.nearest(row["prompt"], NEAREST_ROWS)] if is_wrong else []
        )
        similar = [(case, mask(case.prompt), mask(case.shown_expected or "")) for case in nearest]
        return fragment(
            "eval_row.html",
            row=row,
            parts=row_parts(row, view.against),
            similar=similar,
            images=map(thumbnail, images),
        )

    grouped["General questions"] = list(range(len(view.card.rows), len(rows)))
    show_rows("eval", grouped, row_html)


def _row_metric(card: Scorecard) -> str:
    """The first metric that has a score for each row."""
    return next((name for name in card.scores if name in card.rows[0]), "")


def groups(card: Scorecard) -> dict[str, list[int]]:
    """The rows by what training did to them, judged by the first metric that scores single rows."""
    rows = card.rows
    grouped = {"All rows": list(range(len(rows)))}
    name = _row_metric(card)
    judged = [
        (n, row[name], row.get(f"base.{name}")) for n, row in enumerate(rows) if row.get(name) is not None
    ]
    paired = [(n, own, base) for n, own, base in judged if base is not None]
    if all(own in (0, 1) and base in (0, 1, None) for _, own, base in judged):
        grouped["Fixed"] = [n for n, own, base in paired if own > base]
        grouped["Broken"] = [n for n, own, base in paired if own < base]
        grouped["Still wrong" if paired else "Wrong"] = [n for n, own, base in judged if not own and not base]
    else:
        sign = -1 if card.scores[name].lower_is_better else 1
        grouped["Better"] = [n for n, own, base in paired if sign * (own - base) > 0]
        grouped["Worse"] = [n for n, own, base in paired if sign * (own - base) < 0]
    grouped["Also in training"] = [n for n, row in enumerate(rows) if row["in_training"]]
    return grouped


def sentence(card: Scorecard) -> str:
    name, score = next(iter(card.scores.items()), ("", None))
    if score is None or score.base is None or score.delta is None:
        return ""
    change = f"{name} went from {score.base.value:.3f} to {score.own.value:.3f} on {units.count(len(card.rows), 'row')}."
    if score.verdict == "noise":
        return (
            f"{change} That could be chance; more rows would tell."
            if score.delta.value
            else f"{name} did not change."
        )
    return f"{change} That {'gain' if score.verdict == 'better' else 'drop'} is more than noise."


@dataclass(frozen=True)
class Confusion:
    labels: list[str]
    counts: list[list[int]]
    """A row for each expected label: a column for each label, then one for any other answer."""
    pairs: list[tuple[tuple[str, str], int]]
    total_labels: int


def confusion(rows: Sequence[dict[str, Any]], labels: Sequence[str]) -> Confusion | None:
    """With many labels, the matrix holds those in the commonest mistakes. The whole would be mostly empty."""
    if not labels or rows[0]["answer"] is None:
        return None
    spelled = {as_label(label): label for label in labels}
    counts = Counter(
        tuple(spelled.get(as_label(row[key]), NO_LABEL) for key in ("expected", "answer")) for row in rows
    )
    mistakes = [
        ((wanted, answered), number)
        for (wanted, answered), number in counts.most_common()
        if wanted != answered
    ]
    involved = [label for pair, _ in mistakes for label in pair if label != NO_LABEL]
    shown = (
        list(spelled.values())
        if len(spelled) <= MATRIX_LABELS
        else list(dict.fromkeys(involved))[:MATRIX_LABELS]
    )
    totals = Counter(spelled.get(as_label(row["expected"])) for row in rows)
    matrix = [[counts[wanted, answered] for answered in shown] for wanted in shown]
    matrix = [[*line, totals[wanted] - sum(line)] for wanted, line in zip(shown, matrix, strict=True)]
    return Confusion(shown, matrix, mistakes[:SHOWN_PAIRS], len(spelled)) if shown else None
