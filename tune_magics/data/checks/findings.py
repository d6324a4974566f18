"""The catalogue of findings, each with why it matters and what to do, and the log that collects them."""

import marshal
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from tune_magics.data.rows import Flaw
from tune_magics.data.spool import LazyList, Spool
from tune_magics.records.reports import Finding, Problem, Severity

_SHOWN = 5
_MOST_IN_MEMORY = 100_000
_LINE_BITS = 40


class Advice(NamedTuple):
    severity: Severity
    title: str
    why: str
    fix: str


# fmt: off
CATALOGUE = {
    "unreadable-row": Advice("error", "Unreadable rows",
        "These rows cannot be parsed, so they are skipped.",
        "Mend their quotes and brackets, or write the file with a JSON or CSV library."),
    "bad-characters": Advice("error", "Damaged characters",
        "These rows hold bytes that are not text in the file's encoding, so they are skipped.",
        "Type the damaged characters again and save the whole file as UTF-8."),
    "empty-answer": Advice("error", "Empty answers",
        "An empty answer would teach the model to say nothing, so these rows are skipped.",
        "Fill in the answers or remove the rows."),
    "empty-prompt": Advice("error", "Empty prompts",
        "An answer to nothing teaches the model to ignore its prompt, so these rows are skipped.",
        "Fill in the prompts or remove the rows."),
    "no-answer": Advice("error", "No answer to learn",
        "Only assistant turns are learned, so these rows are skipped.",
        "Add the reply, or check that it has the role assistant."),
    "unknown-role": Advice("error", "Unknown roles",
        "A wrong guess would train the model on the wrong speaker, so these rows are skipped.",
        "Rename the roles to system, user, assistant or tool."),
    "bad-turn": Advice("error", "Malformed conversations",
        "These turns cannot be put into a chat template, so their rows are skipped.",
        'Write a list of {"role": ..., "content": ...}, with a call before each tool result.'),
    "bad-tool-call": Advice("error", "Broken tools or tool calls",
        "The model would learn calls that no program can run, so these rows are skipped.",
        "Give each tool and call a name, and make the arguments a complete JSON object."),
    "not-text": Advice("error", "Audio, video or files",
        "Only text and a user's images are trained, and the answer may depend on the rest, so these rows are skipped.",
        "Replace those parts with text or remove the rows."),
    "missing-image": Advice("error", "Missing images",
        "The answer depends on them, so these rows are skipped.",
        "Give each path from the folder of the data file, and as many images as the prompt has places."),
    "broken-image": Advice("error", "Broken images",
        "They cannot be decoded, so these rows are skipped.",
        "Copy them again, or save them as JPEG, PNG or WebP."),
    "large-image": Advice("error", "Images past the size limit",
        "Decoding them would take too much memory, so these rows are skipped.",
        "Scale or crop them. No model reads more than a few million pixels."),
    "unread-images": Advice("warning", "Images that were not found",
        "None of the first files is there, so the rows are read as text alone.",
        "If the answers depend on the images, give each path from the folder of the data file."),
    "duplicate-image": Advice("info", "Repeated images",
        "Several questions about one image are fine. Such rows are held out together or not at all.",
        "Remove the copies that are not meant."),
    "marked-bad": Advice("error", "Rows marked as not to be learned",
        "They have no answer that may get loss, so they are skipped.",
        "If that is not meant, give an answer weight 1."),
    "failed-reply": Advice("error", "Logged replies that failed",
        "The service cut these off, filtered them or gave an error, so they are skipped.",
        "Ask for them again or remove the rows."),
    "bad-choice": Advice("error", "Answers that name no choice",
        "The right choice is unknown, so these rows are skipped.",
        "Give each answer as the letter of its choice."),
    "bad-label": Advice("error", "Labels that are neither good nor bad",
        "The answer may be a bad one, so these rows are skipped.",
        "Use true or false. To ignore the column, pass --columns label= with nothing after it."),
    "equal-answers": Advice("error", "Pairs with equal answers",
        "Such a pair shows no preference, so it is skipped.",
        "Change one of the answers or remove the row."),
    "secret": Advice("warning", "Likely secrets",
        "A model can repeat what it was trained on to anyone who uses it.",
        "Remove them from the data, and revoke any that are real."),
    "personal-data": Advice("warning", "Likely personal data",
        "A model can repeat what it was trained on to anyone who uses it.",
        "Replace real details with made-up ones."),
    "id-prompts": Advice("warning", "Prompts that look like ids",
        "A model cannot work an answer out from a serial number or a date. The wrong column may be the prompt.",
        "Name the right one with --columns prompt=NAME."),
    "echoed-prompts": Advice("warning", "Answers that equal their prompts",
        "The model would only learn to repeat what it is told.",
        "Name the answer's column with --columns response=NAME."),
    "wrapped-answers": Advice("warning", "Answers that seem to be wrapped in an object",
        "The model would learn to write the whole object as JSON.",
        "If only one field is the answer, name it by its path, as in --columns response=output.text."),
    "unused-context": Advice("warning", "The answers seem to come from a column that is not used",
        "Without it the model learns to make answers up.",
        "Add it to the prompt with --columns input=NAME."),
    "doubtful-encoding": Advice("warning", "The encoding is a guess",
        "A wrong guess garbles every letter beyond ASCII.",
        "If the line looks wrong, name the encoding, as in --encoding windows-1250."),
    "unread-document": Advice("warning", "Documents that could not be read",
        "Nothing of their text is used.",
        "Do as each message says, or take them out of the folder."),
    "overlap": Advice("warning", "Rows that are also held out",
        "The model is tested on prompts that it has seen, so its scores look better than they are.",
        "Remove these rows from the training data or from the held-out data."),
    "cut-off": Advice("warning", "The file is cut off",
        "Rows after this point may be missing.",
        "Download or export the file again."),
    "repaired-row": Advice("warning", "Rows with doubtful quoting",
        "These rows break the rules of their format, and were kept in their likeliest reading.",
        "Look at them in the examples, and escape the quote or line break if the reading is wrong."),
    "garbled-text": Advice("warning", "Garbled or invisible characters",
        "The model learns to write them too. They are left by terminals, or by saving in the wrong encoding.",
        "Export the text again from where it came from, or remove them."),
    "role-order": Advice("warning", "Roles out of order",
        "Some chat templates refuse turns that do not alternate, and a turn may have the wrong role.",
        "Start with the user, join neighbouring turns of one speaker, and keep the system turn first."),
    "unanswered-turn": Advice("warning", "Conversations that end without an answer",
        "Nothing is learned from turns after the last answer. The rest of the row is used.",
        "Add the missing answer if it should be learned."),
    "conflict": Advice("warning", "One prompt with conflicting answers",
        "The model cannot learn both, and will waver between them.",
        "Keep the right answer, unless the variety is intended."),
    "duplicate": Advice("warning", "Exact duplicates",
        "A repeated row counts several times and is soon learned by heart.",
        "--fix OUT.jsonl writes a copy without them."),
    "near-duplicate": Advice("warning", "Near duplicates",
        "Rows that barely differ add training time and little else.",
        "Keep one of each, unless the small difference is what should be learned."),
    "label-imbalance": Advice("warning", "Unbalanced labels",
        "The model will favour common labels, and accuracy will hide its mistakes on rare ones.",
        "Add rows for the rare labels or drop some of the common ones."),
    "label-spelling": Advice("warning", "One label spelled in several ways",
        "The model learns each spelling as a different label.",
        "Spell each label one way."),
    "length-bias": Advice("warning", "Length gives the preference away",
        "The model can satisfy such pairs by changing its length alone, and learn nothing else.",
        "Add pairs of the opposite kind, unless length is what should be learned. simpo and orpo are less affected."),
    "unread-part": Advice("warning", "Parts that were not read",
        "The source holds more than was used.",
        "Choose another sheet or split with --split, or name the files in a list or with a pattern."),
    "test-rows": Advice("warning", "Files that are named as test rows",
        "A model that is trained on its test rows scores better on them than it is.",
        "Name only the training files. If these are meant, give them in a list, or their split with --split."),
    "totals-row": Advice("warning", "Rows that look like totals",
        "A sheet's total or subtotal is no example, and would be learned as one.",
        "Delete these rows, unless they are real examples."),
    "names-as-text": Advice("warning", "Texts that look like file names",
        "No such files were found, so the names themselves are the rows.",
        "Check the names and the working folder. To have addresses read, download them first."),
    "unused-rating": Advice("warning", "A rating is ignored",
        "Answers with a low rating are learned like all others.",
        "Remove the rows with poor answers, or add a label column of true and false."),
    "unused-columns": Advice("info", "Unused columns",
        "The model sees nothing of these columns.",
        "If one matters, give it a role with --columns."),
    "guessed-columns": Advice("info", "Columns chosen by their content",
        "Their names are not known, and only one reading makes sense.",
        "For another reading, use --columns."),
    "json-answers": Advice("info", "Answers that are JSON",
        "The model learns to write these objects and lists as they are.",
        "If only a part is the answer, name it by its path, as in --columns response=answer.0."),
    "json-prompts": Advice("info", "Prompts that are JSON",
        "The model is shown these objects and lists as they are.",
        "If only a part is the prompt, name it by its path, as in --columns prompt=input.text."),
    "first-answer": Advice("info", "Lists of accepted answers",
        "The first of each list is learned.",
        "To learn the whole list as JSON, name its column with --columns."),
    "context-turns": Advice("info", "Answers that get no loss",
        "They are marked as not to be learned, and serve as context for the answers after them.",
        "Remove the mark from any that should be learned."),
    "selected": Advice("info", "Only some rows are used",
        "The others are not checked.",
        "--split, --mix and --limit choose them."),
    "grounded": Advice("info", "Model-generated rows about passages",
        "Rows about one passage are held out together. A score on them is likeness to their teacher.",
        "Read a sample of them beside their passages."),
    "generated": Advice("info", "Model-generated rows",
        "They are trained on, but never held out: a score on them would only measure likeness to their teacher.",
        "Read a sample of them, and evaluate on real rows."),
    "title-rows": Advice("info", "Lines above the header",
        "They were taken for a title.",
        "If they are data, move the header to the top."),
    "guessed-encoding": Advice("info", "Not UTF-8",
        "The encoding is a guess, and a wrong one garbles accented letters.",
        "If the line looks wrong, name the encoding, as in --encoding windows-1250."),
    # Found in one model's tokens, by worker/text/corpus.py.
    "template-refuses": Advice("error", "The model's template refuses the conversation",
        "It cannot be written as a prompt for this model, so it is skipped.",
        "Mend the turns as the message says, or choose a model with a more lenient template."),
    "answer-cut-off": Advice("error", "No answer within the length limit",
        "The prompt alone fills max_length, so the row teaches nothing and is skipped.",
        "Raise --max-length, or shorten the prompts."),
    "stop-cut-off": Advice("warning", "The answer's end is cut off",
        "These rows lose their stop token. With many of them, the model does not learn to stop.",
        "Raise --max-length, or shorten the answers."),
    "special-token": Advice("warning", "The model's special tokens appear in the text",
        "They are trained as plain characters, but llama.cpp and Ollama read them as control tokens.",
        "Remove them. The template adds the real ones."),
    "stray-think": Advice("warning", "An answer has </think> but does not open with <think>",
        "The tag is trained as plain characters, and what comes before it as part of the answer.",
        "If that is reasoning, start the answer with <think>."),
    "reasoning-dropped": Advice("warning", "The model's template leaves reasoning out",
        "Only the answers of these rows are trained.",
        "Choose a reasoning model such as Qwen3, or put the reasoning into the answer's text."),
    "special-token-in-text": Advice("warning", "The model's special tokens appear in plain text",
        "They act as control tokens, and every token gets loss, the user's turns included.",
        "If these are conversations, give them as messages, so that only the answers are trained."),
}
# fmt: on


def place_of(file_number: int, line: int) -> int:
    """A file and a line as one number that sorts in reading order. Zero stands for the data as a whole."""
    return file_number << _LINE_BITS | line


def file_of(place: int) -> int:
    return place >> _LINE_BITS


class ProblemLog:
    """A million rows can have as many problems, so their messages wait on disk."""

    def __init__(self, files: Sequence[str | None]) -> None:
        self._files = files
        self._flaws = Spool()
        self._places = array("q")
        self._entries: dict[str, array[int]] = {}
        self._examples: dict[str, array[int]] = {}

    def locate(self, place: int) -> tuple[int, str | None]:
        file_number, line = divmod(place, 1 << _LINE_BITS)
        return line, self._files[file_number]

    def describe(self, place: int) -> str:
        line, file = self.locate(place)
        return f"line {line:,}" + (f" of {file}" if file else "")

    def add(self, flaw: Flaw, place: int = 0, example: int | None = None) -> None:
        if flaw.code not in self._entries:
            self._entries[flaw.code], self._examples[flaw.code] = array("q"), array("q")
        self._entries[flaw.code].append(len(self._places))
        if example is not None:
            self._examples[flaw.code].append(example)
        self._places.append(place)
        self._flaws.append(marshal.dumps(tuple(flaw)))

    def without(self, code: str) -> "ProblemLog":
        """A log that can be added to without changing what this one reports."""
        copy = ProblemLog(self._files)
        copy._flaws, copy._places = self._flaws, self._places
        copy._entries = {other: entries[:] for other, entries in self._entries.items() if other != code}
        copy._examples = {other: self._examples[other][:] for other in copy._entries}
        return copy

    def flagged(self, code: str) -> list[int]:
        return sorted(set(self._examples.get(code, ())))

    def places(self, code: str) -> set[int]:
        return {self._places[entry] for entry in self._entries.get(code, ())}

    def problems(self) -> Sequence[Problem]:
        entries = (entry for entries in self._entries.values() for entry in entries)
        order = array("q", sorted(entries, key=self._places.__getitem__))
        problems = LazyList(len(order), lambda index: self._problem(order[index]))
        return list(problems) if len(problems) <= _MOST_IN_MEMORY else problems

    def problems_at(self, place: int) -> list[Problem]:
        entries = (entry for entries in self._entries.values() for entry in entries)
        return [self._problem(entry) for entry in entries if self._places[entry] == place]

    def findings(self) -> tuple[Finding, ...]:
        """In the catalogue's order, which has errors first."""
        return tuple(
            Finding(
                code=code,
                count=len(entries),
                examples=tuple(map(self._problem, entries[:_SHOWN])),
                **advice._asdict(),
            )
            for code, advice in CATALOGUE.items()
            if (entries := self._entries.get(code))
        )

    def _problem(self, entry: int) -> Problem:
        code, message = marshal.loads(self._flaws[entry])
        line, file = self.locate(self._places[entry]) if self._places[entry] else (None, None)
        return Problem(line=line, file=file, code=code, message=message, severity=CATALOGUE[code].severity)
