"""Images, in each way that people lay them out and save them."""

import base64
import io
import json
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image as Pillow

import tune_magics as tune
from tests.conftest import write_jsonl
from tests.images.seeing import label_folder, picture
from tune_magics.data.images import pixels_of, take_bytes
from tune_magics.data.reading import read_checked
from tune_magics.records.examples import all_turns, images_of

COLOURS = ("red", "blue", "green")
ASKED = "What is it?"


@pytest.fixture
def folder(tmp_path):
    for colour in COLOURS:
        picture(colour).save(tmp_path / f"{colour}.png")
    return tmp_path


def saved(pixels, kind="PNG", **options):
    pixels.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def encoded(colour):
    return base64.b64encode(saved(picture(colour))).decode()


def chat(question, colour, **columns):
    content = [question, {"type": "text", "text": ASKED}] if isinstance(question, dict) else question
    return {
        "messages": [{"role": "user", "content": content}, {"role": "assistant", "content": colour}]
    } | columns


def contents(data):
    return [
        [turn["content"] for turn in all_turns(data.located(row).example)] for row in range(data.summary.rows)
    ]


def expected(question=ASKED, colours=COLOURS):
    return [[take_bytes(saved(picture(colour))).mark + question, colour] for colour in colours]


def findings(data):
    return {finding.code: finding for finding in data.summary.findings}


LAYOUTS = {
    "TRL, a column of lists": lambda c: chat({"type": "image"}, c, images=[f"{c}.png"]),
    "TRL, a column": lambda c: chat({"type": "image", "text": None}, c, image=f"{c}.png"),
    "a part's image": lambda c: chat({"type": "image", "image": f"{c}.png"}, c),
    "a part's path": lambda c: chat({"type": "image", "path": f"{c}.png"}, c),
    "a part's url": lambda c: chat({"type": "image", "url": f"data:image/png;base64,{encoded(c)}"}, c),
    "a part's base64": lambda c: chat({"type": "image", "base64": encoded(c)}, c),
    "OpenAI": lambda c: chat(
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(c)}"}}, c
    ),
    "marks": lambda c: chat(f"<image>{ASKED}", c, images=[f"{c}.png"]),
    "ShareGPT": lambda c: {
        "conversations": [{"from": "human", "value": f"<image>{ASKED}"}, {"from": "gpt", "value": c}],
        "image": f".\\{c}.png",
    },
    "a table": lambda c: {"image": f"{c}.png", "question": ASKED, "answer": c},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_rows(layout, folder):
    data = read_checked(write_jsonl(folder / "rows.jsonl", map(LAYOUTS[layout], COLOURS)))
    assert contents(data) == expected()
    assert data.summary.images == 3


def test_parquet_holds_its_images(tmp_path):
    rows = [{"image": {"bytes": saved(picture(c)), "path": "gone.png"}, "text": c} for c in COLOURS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert contents(read_checked(tmp_path / "rows.parquet")) == expected("")


def test_rows_in_memory_hold_pillows_images():
    data = read_checked([{"image": picture(c), "question": ASKED, "answer": c} for c in COLOURS])
    [image] = images_of(data.located(1).example)
    assert pixels_of(image).tobytes() == picture("blue").tobytes()


def test_a_folder_with_metadata(folder):
    (folder / "metadata.csv").write_text("file_name,text\n" + "".join(f"{c}.png,{c}\n" for c in COLOURS))
    assert contents(read_checked(folder)) == expected("")


def test_a_folder_with_captions(folder):
    for colour in COLOURS:
        (folder / f"{colour}.txt").write_text(f"{colour}\n")
    assert contents(read_checked(folder)) == expected("", sorted(COLOURS))


def test_a_folder_for_each_label_within_splits(tmp_path):
    label_folder(tmp_path / "train", 4), label_folder(tmp_path / "test", 1)
    (tmp_path / "train" / "red" / ".DS_Store").write_bytes(b"\0\1")
    assert [answer for _, answer in contents(read_checked(tmp_path))] == ["blue"] * 4 + ["red"] * 4
    assert read_checked(tmp_path, split="test").summary.rows == 2


def test_examples_have_typed_parts_that_are_read_back(folder):
    report = tune.check(write_jsonl(folder / "rows.jsonl", map(LAYOUTS["marks"], COLOURS)))
    question, answer = report.examples[0]["messages"]
    assert question["content"] == [
        {"type": "image", "image": str(folder / "red.png")},
        {"type": "text", "text": ASKED},
    ]
    assert answer["content"] == "red"
    assert contents(read_checked(json.loads(json.dumps(list(report.examples))))) == expected()


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    whole = saved(picture("red"))
    return whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (None, "missing-image", "odd.png"),
        (b"<html>Not found</html>", "broken-image", "no image"),
        (saved(picture("red"))[:300], "broken-image", "cut off"),
        (saved(picture("red", (300, 300)), "JPEG")[:2000], "broken-image", "cut off"),
        (png_claiming(10_000, 9_000), "large-image", "80,000,000 pixels"),
        (png_claiming(90_000, 90_000), "large-image", "80,000,000 pixels"),
        (saved(Pillow.new("L", (900, 2))), "large-image", "times as long"),
    ],
    ids=range(7),
)
def test_a_bad_image_is_named_by_its_row(content, code, words, folder):
    if content:
        (folder / "odd.png").write_bytes(content)
    data = read_checked(write_jsonl(folder / "rows.jsonl", map(LAYOUTS["a table"], ("red", "odd", "blue"))))
    assert contents(data) == expected(colours=("red", "blue"))
    [place] = findings(data)[code].examples
    assert place.line == 2 and words in place.message


def test_a_copy_of_an_image_is_a_duplicate(folder):
    (folder / "copy.png").write_bytes((folder / "red.png").read_bytes())
    rows = [
        {"image": name, "question": f"Is it {name}?", "answer": "yes"}
        for name in ("red.png", "blue.png", "copy.png")
    ]
    data = read_checked(write_jsonl(folder / "rows.jsonl", rows))
    assert [place.line for place in findings(data)["duplicate-image"].examples] == [3]


def test_another_picture_under_the_same_name_changes_the_digest(folder):
    rows = write_jsonl(folder / "rows.jsonl", map(LAYOUTS["a table"], COLOURS))
    before = read_checked(rows).digest
    assert read_checked(rows).digest == before
    picture("red", seed=1).save(folder / "red.png")
    assert read_checked(rows).digest != before


def test_exif_rotation_is_honoured():
    upright, exif = picture("red"), Pillow.Exif()
    exif[0x0112] = 6
    image = take_bytes(saved(upright.transpose(Pillow.Transpose.ROTATE_90), exif=exif))
    assert (image.width, image.height) == upright.size
    assert pixels_of(image).tobytes() == upright.tobytes()


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(Pillow.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Pillow.new("P", (8, 8), 0), transparency=0), (255, 255, 255)),
        (saved(Pillow.new("RGB", (8, 8), "red").convert("P"), "GIF"), (255, 0, 0)),
        (saved(Pillow.new("L", (8, 8), 90)), (90, 90, 90)),
        (saved(Pillow.new("I;16", (8, 8), 90 * 257)), (90, 90, 90)),
        (saved(Pillow.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
    ],
    ids=["RGBA", "transparent palette", "palette", "grey", "16-bit grey", "CMYK"],
)
def test_each_mode_looks_as_in_a_viewer(content, colour):
    assert np.asarray(pixels_of(take_bytes(content))).mean((0, 1)) == pytest.approx(colour, abs=2)
