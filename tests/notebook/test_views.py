import nbformat
import pytest
from nbclient import NotebookClient

from tests.conftest import colour_rows, write_jsonl
from tune_magics.panels.chat_panel import Exchange
from tune_magics.panels.job_view import MOST_POINTS, loss_curve
from tune_magics.panels.markup import as_page
from tune_magics.specs.events import Step
from tune_magics.store.events import History


def test_an_answer_is_markdown_that_can_neither_run_nor_fetch_anything():
    answer = (
        "**Bold** <script>alert(1)</script> ![x](http://page.test/x.png) [go](javascript:alert(1)) \x1b[2J"
    )
    page = as_page(
        "chat", "chat", label="<u>", exchanges=[Exchange("<i>hi</i>", answer)], earlier=0, error=""
    )
    assert "<strong>Bold</strong>" in page.html
    assert not [bad for bad in ("<script", "<img", 'href="javascript', "<i>", "<u>") if bad in page.html]
    assert "\x1b" not in page.text


def test_a_long_run_sends_a_bounded_curve(tmp_path):
    rest = {"lr": 0, "grad_norm": 0, "epoch": 0, "tokens": 0, "elapsed": 0, "progress": 0}
    steps = [Step(step=n, loss=float("nan") if n == 1 else 2, **rest) for n in range(1, 5001)]
    points = loss_curve(History(tmp_path, steps=steps))["train"]
    assert len(points) <= MOST_POINTS
    assert (points[0][1], points[-1]) == (None, (5000, 2))


@pytest.mark.slow
@pytest.mark.parametrize("run_type", ["Interactive", "Batch"])
def test_kaggle_gets_no_widget(run_type, tiny_base, tmp_path, monkeypatch):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", run_type)
    data = write_jsonl(tmp_path / "rows.jsonl", colour_rows())
    source = (
        f"%load_ext tune_magics\n%tune check {data}\n%tune train {data} --model {tiny_base} --max-steps 3"
    )
    source += "\nimport sys\nassert not {'torch', 'anywidget'} & set(sys.modules)"
    notebook = NotebookClient(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])).execute()
    outputs = notebook.cells[0].outputs
    assert {output.output_type for output in outputs} == {"stream" if run_type == "Batch" else "display_data"}
    assert "succeeded" in str(outputs) and "Accelerator" in str(outputs)
