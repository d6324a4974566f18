import subprocess
import sys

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


COLAB_STACK = [
    "ipython==7.34.0",
    "ipykernel==6.17.1",
    "ipywidgets==7.7.1",
    "anywidget==0.9.21",
    "jupyter_client<8",
]
ITS_NEEDS = ["backcall", "pickleshare", "decorator", "ipython_genutils", "nest_asyncio", "entrypoints"]


@pytest.mark.slow
def test_the_main_job_leaves_its_results_on_colabs_old_kernel_stack(tiny_base, tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "old"]
    subprocess.run([*pip, *COLAB_STACK, *ITS_NEEDS], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "old"))
    data = write_jsonl(tmp_path / "rows.jsonl", colour_rows())
    cells = [
        "import IPython, ipywidgets\nassert IPython.__version__[0] == ipywidgets.__version__[0] == '7'",
        "%load_ext tune_magics\nassert '--rank' in get_ipython().complete('--ra', '%tune train x --ra')[1]",
        f"%tune check {data}",
        f"run = %tune train {data} --model {tiny_base} --tuning full --lr 5e-3 --max-steps 60",
        "%tune export --quant q8_0",
        "%%tune chat\nsky",
    ]
    notebook = NotebookClient(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    ).execute()
    for cell, expected in zip(
        notebook.cells[2:], ["Usable rows", "data:image/png", "verified", "<p>blue</p>"], strict=True
    ):
        assert any(expected in output.get("data", {}).get("text/html", "") for output in cell.outputs), (
            expected
        )
