"""What `eval` returns."""

import json
from pathlib import Path
from typing import Any

from tune_magics.data import mask
from tune_magics.errors import TuneError, writing_to
from tune_magics.panels.display import Displayed
from tune_magics.panels.eval_panel import EvalView, show_evaluation
from tune_magics.scoring.tables import require_table_name, write_table
from tune_magics.store.evaluations import evaluations_home
from tune_magics.store.files import replacing
from tune_magics.store.runs import cache_key


class Evaluation(Displayed):
    """The scores of one model, beside those of its base model."""

    def __init__(self, view: EvalView, overlap: int) -> None:
        self._view = view
        estimates = view.estimates
        self.metrics = {key: estimate.value for key, estimate in estimates.items()}
        """Each metric as `NAME`, `base.NAME` and `delta.NAME`."""
        self.intervals = {key: (estimate.low, estimate.high) for key, estimate in estimates.items()}
        """The 95% interval of each entry of `metrics`."""
        self.rows = view.card.rows
        """A dict for each row: its prompt, the expected answer, both models' answers, and their scores."""
        self.overlap = overlap
        """How many rows of the data also occur in the training data."""
        self.path = evaluations_home() / cache_key(view.title, view.source, self.metrics) / "rows.jsonl"
        """The saved rows. metrics.json is beside them."""

    def to_frame(self) -> Any:
        """The rows as a pandas DataFrame."""
        try:
            import pandas
        except ImportError:
            raise TuneError("to_frame needs pandas.", "Run %pip install pandas, or use .rows.") from None
        return pandas.DataFrame(self.rows)

    def save(self, path: str | Path) -> Path:
        """Write the rows as JSONL, or as CSV in which no cell can become a formula."""
        path = Path(path).expanduser()
        require_table_name(path)
        with writing_to(path), replacing(path) as scratch:
            write_table(self.rows, scratch, as_csv=path.suffix.lower() == ".csv")
        return path

    def __repr__(self) -> str:
        shown = ", ".join(f"{name} {self.metrics[name]:.3f}" for name in list(self._view.card.scores)[:3])
        return f"<Evaluation of {self._view.title}: {shown}>"

    def _keep(self) -> None:
        self.save(self.path)
        summary = {"metrics": self.metrics, "intervals": self.intervals, "overlap": self.overlap}
        with writing_to(self.path):
            self.path.with_name("metrics.json").write_text(json.dumps(summary, indent=1))

    def _show(self) -> None:
        show_evaluation(self._view, self.path, mask)
