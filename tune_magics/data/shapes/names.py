"""The names that people give their columns, speakers and marks, and what each name suggests."""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any


def names(words: str) -> frozenset[str]:
    return frozenset(word.replace("_", "") for word in words.split())


NAMES_BY_ROLE = {
    "prompt": names(
        "prompt prompts instruction instructions question questions query problem user human q "
        "user_message user_input user_prompt request"
    ),
    "response": names(
        "response responses completion output outputs answer answers assistant reply a gpt bot "
        "assistant_message assistant_response output_text target_text expected_output"
    ),
    "input": names("input inputs context input_text source_text passage"),
    "system": names("system system_prompt system_message system_instruction"),
    "history": names("history chat_history"),
    "messages": names(
        "messages conversations conversation dialog dialogue chat turns contents chat_messages"
    ),
    "tools": names("tools functions"),
    "text": names("text content document body sentence review tweet utterance message article comment"),
    "chosen": names(
        "chosen preferred preferred_output chosen_response response_chosen preferred_response accepted "
        "good_answer good_response response_j chosen_messages"
    ),
    "rejected": names(
        "rejected non_preferred_output rejected_response response_rejected dispreferred "
        "bad_answer bad_response response_k rejected_messages"
    ),
    "label": names(
        "label labels label_text label_name category class intent sentiment topic emotion tag target kto_tag"
    ),
    "reference": names(
        "reference reference_answer ground_truth expected_answer expected gold ideal solution"
    ),
    "prefix": names("prefix fim_prefix"),
    "middle": names("middle fim_middle"),
    "suffix": names("suffix fim_suffix"),
}
ROLES = (*NAMES_BY_ROLE, "reasoning", "choices", "image")
_ROLE_BY_NAME = {name: role for role, names in NAMES_BY_ROLE.items() for name in names}

# These count only beside a prompt and its answer, and only if their cells fit.
REASONING_NAME = re.compile(
    r"(?:complex|long)?cot|chainofthoughts?|think|thoughts?|thoughtprocess|rationale|scratchpad"
    r"|.*(?:reasoning|thinking)(?:content|trace|steps|process|chain|trajectory|trajectories)?"
)
IMAGE_NAMES = names(
    "image images img picture pictures photo image_path image_paths img_path image_file image_name image_url file_name"
)
CAPTION_NAMES = names("caption description transcription ocr")
CHOICES_NAMES = names("choices options endings answer_choices answer_options alternatives")
ARTICLE_NAMES = names("article document story paragraph evidence support contexts passages background")

_SPEAKERS = {
    "system": "system developer",
    "user": "user human prompter customer client visitor",
    "assistant": "assistant gpt chatgpt bot chatbot model ai agent bard bing claude gemini support",
    "tool": "tool observation function function_response tool_response tool_result ipython",
    "call": "function_call tool_call",
}
ROLE_BY_SPEAKER = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in names(speakers)}

_LEARNED_IF = names(
    "weight train training trainable train_on label learn loss loss_weight loss_scale loss_mask step_loss_mask"
)
_CONTEXT_IF = names("masked mask ignore no_loss skip_loss")

FAULT_NAMES = names(
    "bad is_bad wrong is_wrong incorrect is_incorrect flagged is_flagged thumbs_down disliked"
)
"""Columns in which true marks a bad answer."""

VERDICT_NAMES = FAULT_NAMES | names(
    "label labels kto_tag good is_good correct is_correct desirable is_desirable helpful approved accepted "
    "thumbs thumbs_up feedback rating score vote verdict quality liked reward"
)
"""Columns that may mark an answer as good or bad. Their values decide whether they do."""

_BOOKKEEPING = names(
    "id idx index uuid uid key no row source src url uri link path file filename title author date time "
    "timestamp created created_at updated_at meta metadata lang language license split dataset version dump"
)

_GOOD = names("true 1 +1 1.0 yes y good up thumbs_up 👍 positive desirable correct chosen accepted like")
_BAD = names(
    "false 0 -1 0.0 -1.0 no n bad poor down thumbs_down 👎 negative undesirable incorrect wrong rejected dislike"
)
_VERDICTS = dict.fromkeys(_GOOD, True) | dict.fromkeys(_BAD, False)


@lru_cache(maxsize=4096)
def fold(column: str) -> str:
    """`System Prompt `, `system_prompt` and `data.systemPrompt` are one name."""
    return re.sub(
        r"[\W_]+", "", unicodedata.normalize("NFKC", column).rstrip(". ").rpartition(".")[2].casefold()
    )


@lru_cache(maxsize=4096)
def role_of(column: str) -> str | None:
    return _ROLE_BY_NAME.get(fold(column))


def words_of(column: str) -> list[str]:
    """`Customer wrote`, `customer_wrote` and `customerWrote` have the same words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", column))
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def is_bookkeeping(column: str) -> bool:
    name = fold(column)
    return not name or name in _BOOKKEEPING or bool(re.search(r"(?i)^unnamed|^__|[_ ]id$", column))


def verdict(value: object) -> bool | None:
    """Whether a label says good or bad; None when it says neither."""
    return _VERDICTS.get(str(value).casefold().replace("_", "").replace(" ", ""))


def speaker_role(speaker: object) -> str | None:
    if isinstance(speaker, dict):
        speaker = speaker.get("role")
    return ROLE_BY_SPEAKER.get(fold(speaker)) if isinstance(speaker, str) else None


def is_marked(fields: Mapping[str, Any]) -> bool:
    """Whether a turn's fields, by folded name, say that it is not to be learned."""
    for name, value in fields.items():
        if (name in _LEARNED_IF and verdict(value) is False) or (name in _CONTEXT_IF and verdict(value)):
            return True
        # Axolotl can mark spans of a turn. Loss is given by whole turns, so one such span marks it all.
        spans = value if name in ("traindetail", "trainingdetail") and isinstance(value, list) else ()
        if any(isinstance(span, dict) and verdict(span.get("train")) is False for span in spans):
            return True
    return False
