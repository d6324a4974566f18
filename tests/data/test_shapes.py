import json
import shlex

import pytest

from tests.data.examples import answers, assistant, chat, found, system, user
from tune_magics.data.reading import read_checked
from tune_magics.errors import TuneError
from tune_magics.records.examples import as_dict, from_dict, sft_example

HI = chat("Hi", "Yo")
TURNS = HI["messages"]
PAIR = {"prompt": [user("Hi")], "chosen": [assistant("Yo")], "rejected": [assistant("No")]}
BAD = {"prompt": [user("Hi")], "completion": [assistant("Yo")], "label": False}
REFERENCE = {"prompt": [user("Hi")], "reference": "Yo"}
FILL_IN = {"prefix": "if a:", "middle": "\n    ", "suffix": ""}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


@pytest.mark.parametrize(
    ("row", "example"),
    [
        ({"Instruction": "Hi", "INPUT": "", "Output": "Yo", "text": "### Hi Yo"}, HI),
        (
            {"instruction": "Hi", "context": "you", "response": "Yo", "category": "chat"},
            chat("Hi\n\nyou", "Yo"),
        ),
        ({"input": "Hi", "output": "Yo", "metadata": {"label": 0}, "label": "greeting"}, HI),
        ({"input": "Hi", "output": {"a": ["é"]}}, chat("Hi", '{"a": ["é"]}')),
        ({"System Prompt": "Be", "question": "Hi", "answer": "Yo"}, {"messages": [system("Be"), *TURNS]}),
        ({"history": '[["Hi", "Yo"]]', "query": "Hi", "response": "Yo"}, {"messages": TURNS * 2}),
        ({"prompt": [user("Hi")], "completion": [assistant("Yo")]}, HI),
        ({"conversations": [{"From": "Human", "Value": "Hi"}, {"From": "GPT", "Value": "Yo"}]}, HI),
        ({"conversation": [{"human": "Hi", "assistant": "Yo"}]}, HI),
        ({"conversations": {"from": ["human", "gpt"], "value": ["Hi", "Yo"]}}, HI),
        ({"anything": TURNS}, HI),
        ({"messages": TURNS, "prompt": "Hi", "solution": "x", "answer": "y"}, HI),
        ({"messages": [user("Hi")], "answer": "Yo"}, HI),
        ({"messages": [system(""), user([{"type": "text", "text": "Hi"}]), assistant([{"text": "Yo"}])]}, HI),
        ({"sentence": "Hi", "label": 0, "idx": 5}, chat("Hi", "0")),
        ({"text": "Hi", "label": 3, "label_text": "Yo"}, HI),
        ({"headline": "Hi", "category": "Yo"}, HI),
        ({"text": "Hi", "id": 1, "url": "x", "meta": {}}, {"text": "Hi"}),
        (FILL_IN, FILL_IN),
        ({"question": "Hi", "chosen": "Yo", "rejected": "No", "output": "x"}, PAIR),
        ({"chosen": "\n\nHuman: Hi\n\nAssistant: Yo", "rejected": "\n\nHuman: Hi\n\nAssistant: No"}, PAIR),
        ({"chosen": "Hi Yo", "rejected": "Hi No"}, PAIR),
        (
            {"prompt": "Hi", "messages": TURNS, "chosen": TURNS, "rejected": [user("Hi"), assistant("No")]},
            PAIR,
        ),
        ({"conversations": [user("Hi")], "chosen": assistant("Yo"), "rejected": assistant("No")}, PAIR),
        (
            {
                "input": {"messages": [user("Hi")]},
                "preferred_output": TURNS[1:],
                "non_preferred_output": "No",
            },
            PAIR,
        ),
        ({"messages": TURNS, "kto_tag": False}, BAD),
        ({"question": "Hi", "answer": "Yo", "Rating": "Thumbs down"}, BAD),
        ({"question": "Hi", "answer": "Yo", "is_wrong": True}, BAD),
        ({"question": "Hi", "answer": "Yo", "status": "Bad"}, BAD),
        ({"question": "Hi", "answers": {"text": ["Yo", "yo"], "answer_start": [0, 4]}}, HI),
        ({"prompt": "Hi", "ground_truth": "Yo"}, REFERENCE),
        ({"prompt": "Hi"}, {"prompt": [user("Hi")]}),
    ],
)
def test_shape(row, example):
    data = read_checked([row])
    assert data.examples == [example]
    assert not found(data)


def test_rows_of_one_file_may_differ_in_shape():
    rows = [
        {"instruction": "a", "output": "1"},
        chat("b", "2"),
        {"text": "c"},
        {"instruction": "d", "ouput": "4"},
    ]
    data = read_checked([*rows, {"Prompt": "e", "Completion": "5"}])
    assert answers(data) == ["1", "2", "5"]
    assert [problem.line for problem in data.problems if problem.severity == "error"] == [3, 4]
    assert 'has "instruction", "ouput" but no "output"' in data.problems[-1].message


def test_a_label_on_the_last_row_alone_still_counts():
    rows = [{"prompt": f"p{number}", "completion": "c"} for number in range(3)]
    data = read_checked([*rows, {"prompt": "Hi", "completion": "Yo", "label": "bad"}])
    assert data.examples == [BAD]
    assert read_checked([{"text": "a"}, {"text": "b"}, {"text": "Hi", "label": "Yo"}]).examples == [HI]


def test_naming_columns_does_not_drop_the_verdict_unless_asked():
    rows = [{"x": "Hi", "y": "Yo", "label": "false"}]
    assert read_checked(rows, columns={"prompt": "X", "response": "y"}).examples == [BAD]
    assert read_checked(rows, columns={"prompt": "x", "response": "y", "label": ""}).examples == [HI]


def test_a_scale_is_no_verdict_but_is_pointed_out():
    data = read_checked(
        [{"prompt": str(n), "response": "r", "rating": score} for n, score in enumerate([1, 1, 5])]
    )
    assert (data.summary.kind, found(data)) == ("conversation", [(None, "unused-rating")])


@pytest.mark.parametrize(
    ("row", "first_reading"),
    [
        ({"text": "Hi", "mood of writer": "Yo"}, HI),
        ({"question": "Hi", "answer": "Yo", "response": "No"}, HI),
        ({"text": "Hi", "intent": "Yo", "sentiment": "No"}, HI),
        ({"source": "Hi", "target": "Yo"}, HI),
        ({"prompt": "Hi", "sql": "Yo"}, HI),
        ({"prompt": "Hi", "completion": "Yo", "label": 4}, HI),
        ({"id": 1, "en": "Hi", "fr": "Yo"}, HI),
        ({"translation": {"en": "Hi", "fr": "Yo"}}, HI),
    ],
)
def test_two_readings_print_a_columns_line_that_works(row, first_reading):
    with pytest.raises(TuneError) as refusal:
        read_checked([row])
    _, value = shlex.split(refusal.value.fix.splitlines()[1])
    columns = dict(pair.split("=") for pair in value.split(","))
    assert read_checked([row], columns=columns).examples == [first_reading]


def test_class_numbers_under_any_name_are_not_dropped(read):
    with pytest.raises(TuneError, match="--columns prompt=text,response=stars"):
        read("text,stars\nFine.,5\nAwful.,1\n")


def test_two_columns_of_one_name_are_not_merged(read):
    with pytest.raises(TuneError, match="More than one column could be the response"):
        read("prompt,response,response\nHi,Yo,No\n")


@pytest.mark.parametrize(
    ("columns", "example"),
    [
        ({"prompt": "q", "response": "output"}, chat("Hi", "Other")),
        ({"prompt": "q", "reference": "chosen"}, REFERENCE),
        ({"text": "output"}, {"text": "Other"}),
        (
            {"chosen": "rejected", "rejected": "chosen"},
            PAIR | {"chosen": PAIR["rejected"], "rejected": PAIR["chosen"]},
        ),
    ],
)
def test_columns_choose_the_reading(columns, example):
    assert read_checked(
        [{"q": "Hi", "output": "Other", "chosen": "Yo", "rejected": "No"}], columns=columns
    ).examples == [example]


@pytest.mark.parametrize(
    ("columns", "says"),
    [
        ({"promt": "text"}, 'Did you mean "prompt"'),
        ({"answer": "category"}, 'Did you mean "response"'),
        ({"response": "catgory"}, 'Did you mean "category"'),
    ],
)
def test_mistyped_columns(columns, says):
    with pytest.raises(TuneError, match=says):
        read_checked([{"text": "Hi", "category": "Yo"}], columns=columns)


def test_system_goes_only_where_there_is_none():
    rows = [HI, {"messages": [system("Own"), *TURNS]}, {"messages": TURNS, "system": "Column"}]
    examples = read_checked(rows, system="Given").examples
    assert examples == [{"messages": [system(text), *TURNS]} for text in ("Given", "Own", "Column")]


@pytest.mark.parametrize(
    "middle",
    [
        [{"role": "assistant", "content": None, "tool_calls": [CALL]}, {"role": "tool", "content": 2}],
        [
            {"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": 1}'}},
            {"role": "function", "content": "2"},
        ],
        [
            {"from": "function_call", "value": json.dumps(CALL["function"])},
            {"from": "observation", "value": "2"},
        ],
        [
            assistant([{"type": "tool_use", "name": "add", "input": {"a": 1}}]),
            user([{"type": "tool_result", "content": "2"}]),
        ],
    ],
)
def test_tool_calls_have_one_form(middle):
    row = {"messages": [user("Hi"), *middle, assistant("Yo")], "tools": json.dumps([TOOL["function"]])}
    turns = [
        user("Hi"),
        assistant("") | {"tool_calls": [CALL]},
        {"role": "tool", "content": "2"},
        assistant("Yo"),
    ]
    assert read_checked([row]).examples == [{"messages": turns, "tools": [TOOL]}]


def test_reasoning_is_kept_and_empty_tools_are_not():
    turns = [user("Hi"), assistant("Yo") | {"reasoning_content": "Greet."}]
    assert read_checked([{"messages": turns, "tools": "[]"}]).examples == [{"messages": turns}]


@pytest.mark.parametrize(
    ("turns", "code", "is_kept"),
    [
        ([user("A"), *TURNS], "role-order", True),
        ([assistant("Welcome"), *TURNS], "role-order", True),
        ([*TURNS, system("Late"), *TURNS], "role-order", True),
        ([*TURNS, user("Thanks")], "unanswered-turn", True),
        ([assistant("Yo"), user("Hi")], "empty-prompt", False),
        ([user("Hi"), assistant(" "), *TURNS], "empty-answer", False),
        ([user("Hi"), {"role": "tool", "content": "2"}, assistant("Yo")], "bad-turn", False),
        ([user("Hi"), assistant("Yo") | {"weight": 0}], "marked-bad", False),
        ([user([{"type": "image_url", "image_url": "x"}]), assistant("A cat")], "missing-image", False),
        ([user([{"type": "input_audio", "input_audio": "x"}]), assistant("A cat")], "not-text", False),
        ('[{"role": "user", "content": "cut', "bad-turn", False),
    ],
)
def test_odd_conversations_are_named(turns, code, is_kept):
    data = read_checked([chat("Other", "row"), {"messages": turns}])
    assert (found(data), data.summary.rows, data.flagged(code)) == ([(2, code)], 1 + is_kept, [1] * is_kept)
    assert data.examples[-1]["messages"][-1]["role"] == "assistant"


def test_what_sft_learns():
    def learned(fields):
        example = sft_example(from_dict(fields))
        return example and as_dict(example)

    for example in (HI, PAIR, BAD | {"label": True}, REFERENCE):
        assert learned(example) == HI
    assert learned(PAIR | {"tools": [TOOL]}) == HI | {"tools": [TOOL]}
    assert learned(FILL_IN) == FILL_IN
    assert learned(BAD) is None
    assert learned({"prompt": [user("Hi")]}) is None
