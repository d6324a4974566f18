"""The panels, in real JupyterLab."""

import re
import time

import nbformat
import pytest
from playwright.sync_api import expect

from tests.conftest import colour_rows, write_jsonl
from tests.notebook.lab import running_lab

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror='window.injected=1'><b>bold</b> $1 and $2"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("lab")) as lab:
        write_jsonl(lab.root / "rows.jsonl", colour_rows())
        yield lab


def test_the_curve_grows_an_interrupt_saves_and_the_notebook_keeps_a_plot(lab, tiny_base):
    cells = [
        "%load_ext tune_magics",
        f"run = %tune train rows.jsonl --model {tiny_base} --max-steps 100000",
        "6 * 7",
    ]
    notebook = lab.open("train.ipynb", cells)
    notebook.command("notebook:run-all-cells")
    panel = notebook.cell(1).locator('[data-tune-panel="train"]')
    chart = panel.locator(".tune-chart")
    expect(chart.locator("canvas")).to_be_visible()
    expect(chart).not_to_have_attribute("data-points", chart.get_attribute("data-points"))
    expect(panel).to_contain_text("Time left")

    notebook.command("notebook:interrupt-kernel")

    expect(notebook.cell(1)).to_contain_text(
        re.compile(r"TuneError: Training was stopped, and is saved at step \d")
    )
    expect(panel.locator(".tune-badge")).to_have_text("stopped")
    expect(panel.locator("img.tune-plot")).to_be_visible()
    expect(notebook.cell(2)).not_to_contain_text("42")
    assert list(lab.root.glob("tune-runs/*/adapter/adapter_model.safetensors"))

    notebook.command("docmanager:save")
    deadline = time.monotonic() + 60
    while "TuneError" not in (saved := (lab.root / "train.ipynb").read_text()):
        assert time.monotonic() < deadline
        notebook.page.wait_for_timeout(200)
    result = nbformat.reads(saved, as_version=4).cells[1].outputs[0].data
    assert set(result) == {"text/html", "text/plain"} and "data:image/png" in result["text/html"]

    notebook.run(1)
    expect(panel).to_contain_text("Resumed from step")
    expect(chart.locator("canvas")).to_be_visible()
    notebook.command("notebook:interrupt-kernel")
    expect(notebook.cell(1)).to_contain_text("Training was stopped")


def test_rows_are_paged_and_filtered_and_markup_stays_text(lab, tiny_base):
    rows = [
        {"prompt": MARKUP, "completion": "First."},
        *colour_rows(4),
        {"prompt": "Long?", "completion": "word " * 99},
    ]
    write_jsonl(lab.root / "<i>odd.jsonl", rows)
    notebook = lab.open(
        "check.ipynb",
        [f"%load_ext tune_magics\n%tune check <i>odd.jsonl --model {tiny_base} --max-length 200"],
    )
    cell = notebook.run(0)
    tokens = cell.locator(".tune-tokens")
    expect(tokens).to_contain_text(MARKUP)
    expect(cell.locator(".tune-title")).to_have_text("<i>odd.jsonl")
    assert "".join(tokens.locator(".tune-t").all_text_contents()) == "First.<|im_end|>"
    assert notebook.page.evaluate("window.injected") is None

    cell.get_by_label("Next row").click()
    expect(tokens).to_contain_text("sky")
    cell.get_by_label("Rows to show").select_option("The answer's end is cut off")
    expect(tokens).to_contain_text("Long?")
    expect(cell.locator(".tune-controls")).to_contain_text("of 1")


def test_chat_answers_in_a_cell_and_in_its_panel(lab, colour_export):
    cells = [
        "%load_ext tune_magics",
        f"%%tune chat {colour_export.path}\nsky",
        f"%tune chat {colour_export.path} --reset",
    ]
    notebook = lab.open("chat.ipynb", cells)
    notebook.command("notebook:run-all-cells")
    expect(notebook.cell(1).locator(".tune-answer")).to_have_text("blue")
    box = notebook.cell(2).get_by_label("Message")
    box.press_sequentially("grass")
    box.press("Enter")
    expect(notebook.cell(2).locator(".tune-answer")).to_have_text("green")
    notebook.cell(2).get_by_text("Start over").click()
    expect(notebook.cell(2).locator(".tune-answer")).to_have_count(0)


def test_an_evaluation_shows_its_matrix_and_filters_its_rows(lab, colour_run):
    write_jsonl(lab.root / "test.jsonl", [*colour_rows(8), {"prompt": MARKUP, "completion": "<b>tan</b>"}])
    cell = lab.open(
        "eval.ipynb", [f"%load_ext tune_magics\n%tune eval {colour_run.path} --data test.jsonl"]
    ).run(0)
    expect(cell).to_contain_text(
        "exact_match went from 0.000 to 0.889 on 9 rows. That gain is more than noise."
    )
    expect(cell.get_by_role("rowheader").first).to_contain_text("<b>tan</b>")
    cell.get_by_label("Rows to show").select_option("Still wrong")
    expect(cell.locator(".tune-turns")).to_contain_text(MARKUP)
