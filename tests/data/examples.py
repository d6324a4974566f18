"""Short ways to write rows, and to look at what became of them."""

import json

PAIRS = [
    ("What’s a café, exactly?", 'A "small" bar.\nIt sells coffee.'),
    ("Bond's number?", "007"),
    ("Left?", "None"),
]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def chat(prompt, answer):
    return {"messages": [user(prompt), assistant(answer)]}


CHATS = [chat(*pair) for pair in PAIRS]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def found(data):
    """The line and code of each error and warning."""
    return [(problem.line, problem.code) for problem in data.problems if problem.severity != "info"]


def answers(data):
    return [example["messages"][-1]["content"] for example in data.examples]
