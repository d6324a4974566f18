"""`eval --judge`: a model grades each answer, and chooses between two models' answers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tune_magics import units
from tune_magics.base_models.hosted import HostedModel, endpoint_at
from tune_magics.display.live import Live
from tune_magics.errors import TuneError
from tune_magics.host.secrets import adopt_secret
from tune_magics.records.examples import Message, Prompt
from tune_magics.records.jobs import Answer
from tune_magics.records.resident import Sampling
from tune_magics.records.synthesis import Endpoint
from tune_magics.scoring import judging
from tune_magics.scoring.cases import Case
from tune_magics.scoring.judging import Preferences
from tune_magics.scoring.metrics import Metric, Verdict, explained, said
from tune_magics.store.folders import evaluations_home
from tune_magics.store.memo import Memo
from tune_magics.store.resolve import Kind
from tune_magics.store.runs import RunFolder, cache_key
from tune_magics.verbs.answering import Subject, answers_of
from tune_magics.verbs.eval.inputs import EvalOptions
from tune_magics.verbs.importing import resolve_or_import
from tune_magics.verbs.remote import require_trusted

KEY_VARIABLE = "TUNE_JUDGE_KEY"
HOSTED_TOKENS = 2048  # With room for a judge that reasons first.
LOCAL_TOKENS = 128

Chat = list[Message]


def find_judge(options: EvalOptions, *runs: RunFolder | None) -> "Judge | None":
    """`runs` are those whose answers it will see."""
    if options.judge is None:
        if options.rubric is not None or options.judge_model is not None:
            raise TuneError("--rubric and --judge-model are for a judge.", "Name one: --judge MODEL_OR_URL")
        return None
    kinds: tuple[Kind, ...] = ("a base model", "a run", "an export", "a GGUF", "an endpoint")
    reference = resolve_or_import(options.judge, "judge", *kinds, trust_remote_code=options.trust_remote_code)
    if reference.kind != "an endpoint":
        if options.judge_model is not None:
            raise TuneError("--judge-model names a model at a URL.", "Leave it out, or give --judge the URL.")
        return Judge(Subject.of(reference, options.trust_remote_code, options.remote), options)
    adopt_secret(KEY_VARIABLE)
    endpoint = endpoint_at(reference.url, options.judge_model or "", KEY_VARIABLE)
    require_trusted(endpoint, *runs)
    return Judge(endpoint if endpoint.model else _with_only_model(endpoint), options)


def _with_only_model(endpoint: Endpoint) -> Endpoint:
    names = list(HostedModel(endpoint, KEY_VARIABLE).models())
    if len(names) != 1:
        has = (
            f"has {units.count(len(names), 'model')}, such as {', '.join(names[:5])}"
            if names
            else "lists no model"
        )
        raise TuneError(
            f"{endpoint.url} {has}.", "Check that it runs, and name the judge with --judge-model."
        )
    return endpoint.model_copy(update={"model": names[0]})


class Judge:
    def __init__(self, model: Subject | Endpoint, options: EvalOptions) -> None:
        self._model, self._fresh = model, options.fresh
        self.name = model.label if isinstance(model, Subject) else model.model
        self.rubric = (options.rubric or "").strip() or judging.DEFAULT_RUBRIC
        identity = model.identity if isinstance(model, Subject) else model.model_dump()
        self._replies = Memo(evaluations_home() / "verdicts" / f"{cache_key(identity)}.jsonl", options.fresh)
        # By the id of an answer: two rows, or two models, may give equal ones.
        self._grades: dict[int, Verdict] = {}
        self._wins: dict[int, Verdict] = {}

    def metrics(self, compares: bool) -> dict[str, Metric]:
        """They have values once `judge` has been called."""
        metrics = {"judge_score": explained(lambda _, answer: self._grades[id(answer)])}
        if compares:
            metrics["judge_win_rate"] = explained(lambda _, answer: self._wins.get(id(answer), Verdict(None)))
        return metrics

    def judge(
        self, cases: Sequence[Case], own: Sequence[Answer], base: Sequence[Answer], live: Live
    ) -> list[str]:
        """Returns what the user must be told."""
        graded = [
            pair for side in (own, base) for pair in zip(cases, side, strict=False) if not pair[1].skipped
        ]
        requests = [judging.grading_request(case, said(answer), self.rubric) for case, answer in graded]
        grades = self._verdicts(requests, judging.read_grade, judging.GRADE_SCHEMA, live)
        self._grades = {id(answer): grade for (_, answer), grade in zip(graded, grades, strict=True)}
        if all(grade.score is None for grade in grades):
            raise TuneError(
                f"The judge {self.name} graded no answer. {grades[0].reason}",
                "Choose a judge that follows instructions better. The answers are kept.",
            )

        pairs = [
            row for row in zip(cases, own, base, strict=False) if not row[1].skipped and not row[2].skipped
        ]
        self._wins = {id(ours): Verdict(0.5, "The answers are the same.") for _, ours, _ in pairs}
        pairs = [(case, ours, theirs) for case, ours, theirs in pairs if said(ours) != said(theirs)]
        requests = [
            judging.comparing_request(case, said(first), said(second), self.rubric)
            for case, ours, theirs in pairs
            for first, second in ((ours, theirs), (theirs, ours))
        ]
        winners = self._verdicts(requests, judging.read_winner, judging.WINNER_SCHEMA, live)
        preferences = list(map(Preferences, winners[::2], winners[1::2]))
        self._wins |= {id(ours): both.verdict for (_, ours, _), both in zip(pairs, preferences, strict=True)}

        notices = []
        if unread := [verdict for verdict in (*grades, *winners) if verdict.score is None]:
            notices.append(
                f"{len(unread):,} of the judge's {len(grades) + len(winners):,} replies held no verdict, and "
                f"are left out. {unread[0].reason}"
            )
        if (swayed := sum(both.follows_order for both in preferences)) > len(preferences) / 4:
            notices.append(
                f"In {swayed:,} of {units.count(len(preferences), 'row')} the judge chose by the order of the "
                "answers, which counts as a tie. A stronger judge would tell them apart."
            )
        return notices

    def _verdicts(
        self, chats: list[Chat], read: Callable[[str], Verdict], schema: dict[str, Any], live: Live
    ) -> list[Verdict]:
        new = list({repr(chat): chat for chat in chats if chat not in self._replies}.values())
        for chat, reply in zip(new, self._ask(new, schema, live), strict=True) if new else ():
            self._replies[chat] = reply
        return [
            Verdict(None, f"No reply: {problem}") if problem else read(text)
            for text, problem in map(self._replies.__getitem__, chats)
        ]

    def _ask(self, chats: list[Chat], schema: dict[str, Any], live: Live) -> Iterator[tuple[str, str | None]]:
        """Each reply's text, and why there is none."""
        if isinstance(self._model, Subject):
            cases = [Case(line, None, Prompt(chat)) for line, chat in enumerate(chats, 1)]
            answers, _ = answers_of(
                self._model, cases, [], live, fresh=self._fresh, max_tokens=LOCAL_TOKENS, json_schema=schema
            )
            yield from ((said(answer), answer.skipped) for answer in answers)
            return
        hosted = HostedModel(self._model, KEY_VARIABLE)
        for start in range(0, len(chats), hosted.batch_size):
            live.phase(f"Asking {self.name}", start, len(chats))
            yield from hosted.ask(
                chats[start : start + hosted.batch_size], Sampling(max_tokens=HOSTED_TOKENS)
            )
