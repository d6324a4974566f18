import datetime
import json
import subprocess
import sys
from pathlib import Path

import pytest

import tune_magics as tune
from tests.data.examples import CHATS, PAIRS, ROWS, answers, assistant, chat, found, jsonl, user
from tune_magics.data.checked import require_trainable
from tune_magics.data.reading import read_checked
from tune_magics.errors import TuneError
from tune_magics.frontend import flags
from tune_magics.frontend.magic import split_words


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"messages": [user(f"Run {name}"), assistant("") | {"tool_calls": [call]}]}


CALLS = [calling("count", item="mug"), calling("timer", minutes=10)]


def save(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def test_folder_and_pattern(tmp_path):
    save(tmp_path, {"a.jsonl": jsonl(ROWS[:2]), "more/b.csv": "question,answer\nLeft?,None\nRight?,\n"})
    save(tmp_path, {"README.md": "About.", ".ipynb_checkpoints/a.jsonl": jsonl(ROWS)})
    data = read_checked(tmp_path)
    assert data.examples == CHATS
    assert data.locate(2) == (2, "more/b.csv")
    assert [(problem.file, problem.line) for problem in data.problems] == [("more/b.csv", 3)]
    assert read_checked(f"{tmp_path}/**/*.csv").examples == CHATS[2:]


def test_a_folder_of_splits_gives_one_split(tmp_path):
    save(tmp_path, {"train.jsonl": jsonl(ROWS[:2]), "test.jsonl": jsonl(ROWS[2:])})
    data = read_checked(tmp_path)
    assert (data.examples, found(data)) == (CHATS[:2], [(None, "unread-part")])
    assert read_checked(tmp_path, split="test").examples == CHATS[2:]
    with pytest.raises(TuneError, match="no splits"):
        read_checked(tmp_path / "train.jsonl", split="test")


@pytest.mark.parametrize(
    ("typed", "says"),
    [
        ("sets/trian.csv", 'Did you mean "sets/train.csv"'),
        ("set/train.csv", 'Did you mean "sets/train.csv"'),
        ("sets/train", 'Did you mean "sets/train.csv"'),
        ("data/train", 'There is no file "data/train"'),
        ("elsewhere/train.csv", 'There is no file "elsewhere/train.csv"'),
        ("sets/*.json", "There is no file"),
        ("x" * 5000, "too long"),
        ("s3://key:secret@bucket/a.csv", "Cannot read s3:// addresses"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistyped_path_is_no_hub_id(tmp_path, monkeypatch, typed, says):
    save(tmp_path, {"sets/train.csv": "text\nHello\n"})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tune_magics.data.readers.sources.hub_files", lambda *_: pytest.fail("asked the hub"))
    with pytest.raises(TuneError, match=says):
        read_checked(typed)


@pytest.mark.skipif(Path("/content/drive/MyDrive").exists(), reason="Google Drive is mounted")
def test_a_drive_path_says_how_to_mount():
    with pytest.raises(TuneError, match=r"drive\.mount"):
        read_checked("/content/drive/MyDrive/train.csv")


def test_workbook_cells_read_as_the_sheet_shows_them(tmp_path):
    import openpyxl

    cells = [(7.0, "General", "7"), (0.1 + 0.2, "General", "0.3"), (42, "0000", "0042"), (0.25, "0%", "25%")]
    cells += [(1234.5, "#,##0.00", "1,234.50"), (datetime.date(2021, 3, 1), "yyyy-mm-dd", "2021-03-01")]
    book = openpyxl.Workbook()
    book.active.append(["Notes about this workbook"])
    sheet = book.create_sheet("Rows")
    for record in (["A title"], [], [None, "Question", "Answer"]):
        sheet.append(record)
    for number, (value, style, _) in enumerate([*cells, ("#REF!", "General", None)]):
        sheet.append([None, f"q{number}", value])
        sheet.cell(sheet.max_row, 3).number_format = style
    other = book.create_sheet("Other")
    for record in (("prompt", "response"), *PAIRS):
        other.append(record)
    book.save(path := tmp_path / "book.csv")

    data = read_checked(path)
    assert answers(data) == [shown for *_, shown in cells]
    assert found(data) == [(None, "unread-part"), (10, "empty-answer")]
    assert read_checked(path, split="other").examples == CHATS
    with pytest.raises(TuneError, match='Did you mean "Other"'):
        read_checked(path, split="Othr")


def test_arrow_padding_does_not_reach_tool_calls(tmp_path):
    import pandas
    import polars
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist(CALLS)
    pyarrow.parquet.write_table(table, path := tmp_path / "calls")
    for source in (
        path,
        table,
        pandas.read_parquet(path),
        polars.read_parquet(path),
        polars.scan_parquet(path),
    ):
        assert read_checked(source).examples == CALLS


def test_pandas_missing_values_and_whole_numbers():
    import pandas

    frame = pandas.DataFrame({"q": ["a", "b", None, "d"], "input": pandas.NA, "a": [7, None, None, 0]})
    data = read_checked(frame)
    assert (data.examples, found(data)) == ([chat("a", "7"), chat("d", "0")], [(2, "empty-answer")])
    assert read_checked(pandas.DataFrame(ROWS).set_index("prompt")).examples == CHATS


@pytest.mark.slow
def test_datasets_give_class_names(tmp_path):
    import datasets

    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    )
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]}, features=features)
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([1]))
    dataset.to_parquet(tmp_path / "rows.parquet")
    splits.save_to_disk(tmp_path / "saved")
    for source in (
        dataset,
        dataset.with_format("numpy"),
        splits,
        tmp_path / "rows.parquet",
        tmp_path / "saved",
    ):
        assert answers(read_checked(source)) == ["yes", "no"]
    assert answers(read_checked(splits, split="test")) == ["no"]
    assert read_checked(datasets.Dataset.from_list(CALLS)).examples == CALLS


def test_other_objects():
    assert read_checked(row for row in ROWS).examples == CHATS
    assert read_checked({"prompt": ["Hi"], "response": ["Yo"]}).examples == [chat("Hi", "Yo")]
    assert found(read_checked([*ROWS, None, 5])) == [(4, "unreadable-row"), (5, "unreadable-row")]
    endless = {"text": "a"}
    endless["self"] = endless
    for source, says in (
        (None, "Pass a path"),
        (ROWS[0], "Pass a path"),
        ([], "no rows"),
        ([endless], "nested"),
    ):
        with pytest.raises(TuneError, match=says):
            read_checked(source)


def test_examples_outlive_their_data_and_act_as_a_list():
    examples = read_checked(ROWS).examples
    assert (examples[-1], examples[1:], list(examples), list(examples)) == (
        CHATS[-1],
        CHATS[1:],
        CHATS,
        CHATS,
    )
    with pytest.raises(IndexError):
        examples[3]


def test_digest_follows_every_byte_and_option(read):
    text = jsonl(ROWS)
    changed = [read(text), read(text + "\n"), read(text, system="Be"), read(text, columns={"text": "prompt"})]
    assert len({data.digest for data in changed}) == 4
    assert read(text, "another name").digest == changed[0].digest


def test_a_fresh_process_gives_the_same_digest_and_imports_nothing_heavy():
    script = (
        "import sys; from tune_magics.data.reading import read_checked; "
        f"print(read_checked({json.dumps(ROWS)}).digest, "
        "*{'pandas', 'polars', 'datasets', 'pyarrow', 'openpyxl', 'torch'} & set(sys.modules))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert printed.split() == [read_checked(ROWS).digest]


def test_progress_is_reported(monkeypatch):
    monkeypatch.setattr("tune_magics.data.reading._REPORT_SECONDS", 0)

    class Phases(list):
        def phase(self, label, done=None, total=None):
            self.append((label, done, total))

    read_checked([{"text": str(number)} for number in range(2001)], reporter=(phases := Phases()))
    assert ("Checking rows", 2000, 2001) in phases


@pytest.mark.parametrize(
    "text",
    [
        "from_user,the agent's words\nWhy?,Because.\nHow?,So.\n",
        "What is it for?,It is for tea.\nWhy?,Because.\nHow?,So.\n",
    ],
)
def test_the_columns_that_an_error_suggests_can_be_pasted(tmp_path, text):
    save(tmp_path, {"rows.csv": text})
    with pytest.raises(TuneError) as failure:
        read_checked(tmp_path / "rows.csv")
    words = ["check", str(tmp_path / "rows.csv"), *split_words(failure.value.fix.splitlines()[1])]
    command = flags.parse("%tune", words)
    assert command.verb.run(command.options("%tune")).examples[-1] == chat("How?", "So.")


def test_mostly_broken_data_can_be_trained_on_as_its_error_says(tmp_path):
    data = read_checked([*ROWS, *[{"prompt": "Why?", "response": ""}] * 9])
    with pytest.raises(TuneError, match="check --fix OUT"):
        require_trainable(data)
    save(tmp_path, {"rows.jsonl": jsonl([*ROWS, *[{"prompt": "Why?", "response": ""}] * 9])})
    tune.check(tmp_path / "rows.jsonl", fix=tmp_path / "OUT.jsonl")
    require_trainable(fixed := read_checked(tmp_path / "OUT.jsonl"))
    assert fixed.examples == CHATS
