"""The panels, in real JupyterLab."""

import json
import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.conftest import colour_rows, write_jsonl
from tests.display.lab import panel as panel_in
from tests.display.written_runs import WrittenRun
from tests.images.seeing import label_folder
from tests.verbs.test_train import wait_for
from tune_magics.records.events import Ended, Probed, Sample, Validated
from tune_magics.store.runs import RunFolder

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror='window.injected=1'><b>bold</b> $1 and $2"


def expect_growth(panel):
    chart = panel.locator(".tune-chart").first
    expect(chart.locator("canvas")).to_be_visible()
    expect(chart).not_to_have_attribute("data-points", chart.get_attribute("data-points"))


def test_the_curve_grows_interrupt_and_stop_both_save_and_the_notebook_keeps_a_plot(lab, tiny_base):
    cells = [
        "%load_ext tune_magics",
        f"run = %tune train rows.jsonl --model {tiny_base} --max-steps 100000 --name grows",
        "6 * 7",
    ]
    notebook = lab.open("train.ipynb", cells)
    notebook.command("notebook:run-all-cells")
    panel = notebook.cell(1).locator('[data-tune-panel="train"]:visible')
    expect_growth(panel)
    expect(panel).to_contain_text("Time left")

    def saved_step():
        expect(notebook.cell(1)).to_contain_text("TuneError: Training was stopped, and is saved at step")
        expect(panel.locator(".tune-header .tune-badge")).to_have_text("stopped")
        return int(re.search(r"saved at step ([\d,]+)", notebook.cell(1).inner_text())[1].replace(",", ""))

    notebook.command("notebook:interrupt-kernel")
    interrupted_at = saved_step()
    expect(notebook.cell(2)).not_to_contain_text("42")
    assert list(lab.root.glob("tune-runs/grows-*/adapter/adapter_model.safetensors"))

    notebook.run(1)
    expect(panel).to_contain_text("Resumed from step")
    expect_growth(panel)
    panel.get_by_role("button", name="Stop").click()
    assert saved_step() > interrupted_at

    notebook.save()
    saved = nbformat.read(lab.root / "train.ipynb", as_version=4)
    assert set(saved.cells[1].outputs[0].data) == {"text/html", "text/plain"}
    plot = notebook.cell(1).get_by_alt_text("Loss by step", exact=True)
    expect(plot).to_be_visible()
    assert plot.evaluate("image => image.naturalWidth") > 600


def following(name):
    return f"import tune_magics\nrun = next(run for run in tune_magics.runs() if run.id == {name!r})\n"


def reloaded(lab, run, last_line):
    run.take(1000)
    notebook = lab.open(f"{run.folder.id}.ipynb", [following(run.folder.id) + last_line])
    panel = notebook.run(0).locator('[data-tune-panel="train"]:visible')
    chart = panel.locator(".tune-chart").first
    expect(chart).to_have_attribute("data-points", "1000")
    run.take(10)
    expect(chart).to_have_attribute("data-points", "1010")
    notebook.save()
    notebook.page.reload()
    run.take(10)
    return panel, chart


def test_a_reloaded_page_gets_the_whole_curve_and_goes_on(lab):
    with WrittenRun(lab.root / "tune-runs" / "reloaded", planned=2000).alive() as run:
        panel, chart = reloaded(lab, run, "run")
        expect(chart).to_have_attribute("data-points", "1020")
        panel.get_by_role("button", name="Stop").click()
        expect(panel).to_contain_text("Saving and stopping")
        wait_for(run.folder.stop_file.exists)  # The page says so before the kernel has heard.
        run.write(Ended(status="stopped"))
    expect(panel.locator(".tune-header .tune-badge")).to_have_text("stopped")


def test_while_a_cell_waits_a_reloaded_page_follows_the_status_bar_and_then_gets_the_result(lab):
    """A busy kernel cannot tell a new page about its widgets."""
    with WrittenRun(lab.root / "tune-runs" / "waited-for", planned=2000).alive() as run:
        panel, _ = reloaded(lab, run, "run.wait();")
        expect(panel.page.get_by_role("button", name="waited-for: 51%")).to_be_visible()
        run.write(Ended(status="succeeded"))
    expect(panel.get_by_alt_text("Loss by step", exact=True)).to_be_visible()
    expect(panel).to_contain_text("Step 1,020")
    expect(panel.locator(".tune-header .tune-badge")).to_have_text("succeeded")


def test_where_no_click_can_arrive_the_curve_still_grows_and_the_panel_says_to_interrupt(lab):
    with WrittenRun(lab.root / "tune-runs" / "deaf", method="sft").alive() as run:
        run.take(40, measures=lambda step: {"reward.<b>": step / 100})
        run.write(Validated(step=40, loss=0.75))
        run.write(Probed(step=40, samples=(Sample(prompt=MARKUP, answer=MARKUP),)))
        run.folder.log_file.write_text(MARKUP)
        notebook = lab.open("deaf.ipynb", [following("deaf") + "run.wait();"])
        kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
        notebook.page.evaluate(
            f"{kernel}.interrupt = undefined"
        )  # Colab and VS Code offer a widget no such call.
        panel = notebook.run(0).locator('[data-tune-panel="train"]:visible')
        chart = panel.locator(".tune-chart").first
        expect(chart).to_have_attribute("data-points", "40")
        run.take(10)
        expect(chart).to_have_attribute("data-points", "50")
        expect(panel).to_contain_text("Interrupt the kernel to save and stop")
        expect(panel.get_by_role("button", name="Stop")).to_be_hidden()

        chart.press("ArrowLeft")
        expect(panel.locator(".tune-tip").first).to_contain_text(re.compile(r"Step 50.*validation at 400.75"))
        panel.get_by_label("Log scale").check()
        expect(chart).to_have_attribute("data-scale", "log")
        unsmoothed = chart.get_attribute("aria-label")
        panel.get_by_label("Smoothing").fill("1")
        expect(chart).not_to_have_attribute("aria-label", unsmoothed)
        expect(panel.locator(".tune-card").first).to_contain_text("Reward: <b>")
        expect(panel.get_by_role("cell")).to_have_text([MARKUP, MARKUP])
        expect(panel.locator(".tune-code")).to_have_text(MARKUP)
        assert notebook.page.evaluate("window.injected") is None
        run.write(Ended(status="succeeded"))


def test_rows_are_paged_and_filtered_and_markup_stays_text(lab, notebook, tiny_base):
    rows = [
        {"prompt": MARKUP, "completion": "First."},
        *colour_rows(4),
        {"prompt": "Long?", "completion": "word " * 99},
    ]
    write_jsonl(lab.root / "<i>odd.jsonl", rows)
    with (lab.root / "<i>odd.jsonl").open("a") as file:
        file.write('{"prompt": "Unanswered", "completion": ""}\n')
    cell = notebook.add(f"%tune check <i>odd.jsonl --model {tiny_base} --max-length 200")
    tokens = cell.locator(".tune-tokens:visible")
    expect(tokens).to_contain_text(MARKUP)
    expect(cell.locator(".tune-title")).to_have_text("<i>odd.jsonl")
    assert "".join(tokens.locator(".tune-t").all_text_contents()) == "First.<|im_end|>"
    assert notebook.page.evaluate("window.injected") is None

    cell.get_by_label("Next row").click()
    expect(tokens).to_contain_text("sky")
    cell.get_by_label("Next row").evaluate("button => { button.click(); button.click(); button.click() }")
    expect(tokens).to_contain_text("coal")
    cell.get_by_label("Rows to show").select_option("Skipped rows")
    expect(panel_in(cell, "check").last).to_contain_text("Unanswered")
    cell.get_by_label("Rows to show").select_option("The answer's end is cut off")
    expect(tokens).to_contain_text("Long?")
    expect(cell.locator(".tune-controls")).to_contain_text("of 1")


def test_chat_streams_stops_compares_and_saves_a_correction(lab, notebook, colour_export, colour_run):
    expect(notebook.add(f"%%tune chat {colour_export.path}\nsky").locator(".tune-answer")).to_have_text(
        "blue"
    )
    panel = panel_in(notebook.add(f"%tune chat {colour_run.path} --max-tokens 4"), "chat")
    box, answers = panel.get_by_label("Message"), panel.locator(".tune-answer")
    panel.get_by_role("checkbox", name="GGUF").check()
    box.press_sequentially("grass")
    box.press("Enter")
    expect(answers).to_have_text(["green", "green"])

    panel.get_by_role("group", name="GGUF").get_by_text("Correct or keep").click()
    panel.get_by_label("The right answer").fill(MARKUP)
    panel.get_by_text("Save to golden.jsonl").click()
    expect(panel.locator(".tune-golden")).to_contain_text(MARKUP)
    turns = json.loads((lab.root / "golden.jsonl").read_text())["messages"]
    assert [turn["content"] for turn in turns] == ["Name the colour.", "grass", MARKUP]
    panel.get_by_text("Start over").click()
    expect(answers).to_have_count(0)

    panel.get_by_text("System prompt and sampling").click()
    panel.get_by_label("Top p").fill("7")
    box.fill("sky")
    box.press("Enter")
    expect(panel.get_by_role("alert")).to_contain_text("top_p should be less than or equal to 1")
    expect(box).to_have_value("sky")

    # The untrained model, held to its likeliest token, talks on and on.
    panel.get_by_label("Top p").fill("1")
    panel.get_by_label("Max tokens").fill("2000")
    for side in ("Base", "Tuned", "GGUF"):
        panel.get_by_role("checkbox", name=side).set_checked(side == "Base")
    box.press("Enter")
    expect(panel.locator(".tune-typing")).to_contain_text(re.compile(r"\S"))
    expect(panel.locator(".tune-side-name")).to_have_text("Base")
    panel.get_by_role("button", name="Stop").click()
    expect(panel.locator(".tune-transcript")).to_contain_text("Stopped.")


def test_pictures_are_shown_by_check_and_eval_and_can_be_chosen_or_pasted_in_chat(lab, notebook, sighted):
    run, export = sighted
    data = label_folder(lab.root / "pictures", 2)
    checked = panel_in(
        notebook.add(f"%tune check pictures --model {RunFolder(run.path).job.model.name}"), "check"
    )
    expect(checked.locator(".tune-images img").first).to_be_visible()
    expect(checked.locator(".tune-images").first).to_contain_text(re.compile(r"30 × 70, \d+ tokens"))
    scored = panel_in(notebook.add(f"%tune eval {run.path} --data pictures --no-forgetting"), "eval")
    expect(scored.locator(".tune-images img").first).to_be_attached()

    panel = panel_in(notebook.add(f"%tune chat {export.path} --max-tokens 4"), "chat")
    box = panel.get_by_label("Message")
    panel.locator("input[type=file]").set_input_files(data / "red" / "1.png")
    expect(panel.get_by_label("Remove image 1")).to_be_visible()
    box.press("Enter")
    expect(panel.locator(".tune-answer")).to_have_text("red")
    panel.get_by_text("Start over").click()
    paste = """(box, bytes) => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png", { type: "image/png" }));
        box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true, cancelable: true }));
    }"""
    box.evaluate(paste, list((data / "blue" / "1.png").read_bytes()))
    expect(panel.get_by_label("Remove image 1")).to_be_visible()
    box.press("Enter")
    expect(panel.locator(".tune-answer")).to_have_text("blue")


def test_keys_stay_in_the_chat_which_saves_only_approved_answers_to_its_own_file(
    lab, notebook, colour_export
):
    chat = f"tune chat {colour_export.path} --max-tokens 4"
    panel = panel_in(notebook.add(f"%{chat} --golden mine.jsonl"), "chat")
    box, keys, cells = (
        panel.get_by_label("Message"),
        notebook.page.keyboard,
        notebook.page.locator(".jp-Cell"),
    )
    expect(box).to_be_visible()
    expect(notebook.add(f"%%{chat}\nsky").locator(".tune-answer")).to_have_text("blue")
    count = cells.count()
    for target in ("Tuned", "Tuned", "GGUF of"):
        panel.get_by_text(target).first.click()
        keys.type("xmab")  # To the notebook: cut, make Markdown, and insert two cells.
    box.press_sequentially("snow\n")
    expect(panel.get_by_text("Correct or keep")).to_have_count(2)
    assert cells.count() == count

    panel.get_by_text("Correct or keep").last.click()
    keys.type("\nas milk")
    panel.get_by_text("Save to mine.jsonl").click()
    expect(panel).to_contain_text("mine.jsonl has 1 row")
    turns = json.loads((lab.root / "mine.jsonl").read_text())["messages"]
    assert [turn["content"] for turn in turns] == ["Name the colour.", "snow", "white\nas milk"]


def test_a_message_waits_for_a_busy_kernel_and_comes_back_if_it_is_stopped_unanswered(
    lab, notebook, colour_run
):
    panel = panel_in(notebook.add(f"%tune chat {colour_run.path} --reset --max-tokens 4"), "chat")
    box = panel.get_by_label("Message")
    expect(box).to_be_visible()
    waiting = "import os, time\nprint('wait' + 'ing')\nwhile not os.path.exists('go'): time.sleep(0.05)"
    expect(notebook.add(waiting)).to_contain_text("waiting")
    box.press_sequentially("grass\n")
    expect(panel.locator(".tune-question:visible")).to_have_text("grass")
    (lab.root / "go").touch()
    expect(panel.locator(".tune-answer")).to_have_text("green")

    for side in ("Base", "Tuned"):
        panel.get_by_role("checkbox", name=side).set_checked(side == "Base")
    box.press_sequentially("coal\n")
    panel.get_by_role("button", name="Stop").click()  # Base has yet to be loaded.
    expect(box).to_have_value("coal")


def test_a_background_run_says_why_it_failed_and_claims_no_validation_of_step_0(lab, notebook):
    with WrittenRun(lab.root / "tune-runs" / "failing").alive() as run:
        run.write(Validated(step=0, loss=9.876))
        run.take(3)
        panel = panel_in(notebook.add(following("failing") + "run"), "train")
        expect(panel).to_contain_text("Step 3 of 100")
        expect(panel.locator(".tune-stats")).not_to_contain_text("9.876")
        run.write(Ended(status="failed", message="The loss is not a number."))
    expect(panel.locator(".tune-error")).to_contain_text("The loss is not a number.")


def test_each_exported_file_downloads_with_its_modelfile_and_a_stopped_server_says_so(notebook, tiny_base):
    train = f"%tune train rows.jsonl --model {tiny_base} --name shipped --max-steps 1"
    cell = notebook.add(f"{train}\n%tune export shipped --quant q8_0,f16")
    for quant in ("q8_0", "f16"):
        row, names = cell.locator(f'[data-tune-install="{quant}"]'), []
        expect(row.locator("a[download]")).to_have_count(2)
        for link in row.locator("a[download]").all():
            with notebook.page.expect_download() as download:
                link.click()
            names.append((download.value.suggested_filename, download.value.path().read_bytes()))
        (gguf, weights), (modelfile, text) = names
        assert weights.startswith(b"GGUF") and quant in gguf.lower() and gguf in text.decode()
        assert row.locator("code").inner_text().endswith(f"-f {modelfile}")

    served = panel_in(notebook.add("server = %tune serve shipped"), "serve").locator(
        ".tune-header .tune-badge"
    )
    expect(served).to_have_text("running")
    notebook.add("server.stop()")
    expect(served).to_have_text("stopped")


def test_an_evaluation_shows_its_matrix_and_filters_its_rows(lab, notebook, colour_run):
    write_jsonl(lab.root / "test.jsonl", [*colour_rows(8), {"prompt": MARKUP, "completion": "<b>tan</b>"}])
    cell = notebook.add(f"%tune eval {colour_run.path} --data test.jsonl")
    expect(cell).to_contain_text(
        "exact_match went from 0.000 to 0.889 on 9 rows. That gain is more than noise."
    )
    expect(cell.get_by_role("rowheader").first).to_contain_text("<b>tan</b>")
    cell.get_by_label("Rows to show").select_option("Still wrong")
    expect(cell.locator(".tune-turns:visible")).to_contain_text(MARKUP)
    expect(
        cell.get_by_text("The training rows that are most like it").locator("visible=true")
    ).to_be_visible()


def test_an_experiment_follows_its_controls_and_keeps_markup_as_text(notebook, colour_run):
    cells = [f"%tune explain {term} --run {colour_run.path}" for term in ("token", "temperature --text sky")]
    tokens = panel_in(notebook.add(cells[0]), "explain")
    tokens.get_by_label("Text").fill(MARKUP)
    expect(tokens).to_contain_text(f"{len(MARKUP)} characters")
    assert "".join(tokens.locator(".tune-piece").all_text_contents()) == MARKUP.replace(" ", "·")

    choices = panel_in(notebook.add(cells[1]), "explain")
    expect(choices.locator(".tune-side-name")).to_have_text(["Base", "Tuned"])
    choices.get_by_label("Top-k").press("ArrowRight")
    notebook.page.keyboard.press("ArrowRight")
    expect(choices.get_by_text("cut", exact=True)).to_have_count(16)


def test_review_decides_by_keys_and_saves_a_copy(lab, notebook, colour_run):
    shown = panel_in(notebook.add(f"%tune review {colour_run.path}"), "review")
    shown.get_by_text("1 of 32").click()
    notebook.page.keyboard.type("dkcpink\n")
    expect(shown).to_contain_text("1 kept, 1 corrected, 1 dropped")
    notebook.page.keyboard.type("s")
    expect(shown).to_contain_text("Saved 31 rows")
    assert (lab.root / "colours_reviewed.jsonl").read_text().count('"pink"') == 1
