"""A model and workloads that need no download: SmolLM2-135M's shape with random weights, and rows of random words."""

import random
from pathlib import Path

VOCABULARY = 49152
TEMPLATE = (
    "{% for turn in messages %}<start> {{ turn.role }} {{ turn.content }}<end> {% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)
# Words in the shared system prompt, and the ranges of those in a question and in an answer.
LENGTHS = {
    "short": (18, (6, 24), (3, 9)),
    "general": (20, (30, 100), (50, 200)),
    "long": (570, (6, 24), (3, 9)),
}


def save_model(folder: Path) -> str:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = ["<end>", "<start>", "<unknown>", "system", "user", "assistant"]
    words += [f"w{number}" for number in range(VOCABULARY - len(words))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "pad_token": "<end>", "extra_special_tokens": ["<start>"]}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special).save_pretrained(folder)
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    }
    config = LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=30, tie_word_embeddings=True, eos_token_id=0, **sizes
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def conversations(name: str, count: int) -> list[list[dict[str, str]]]:
    chance, (shared, question, answer) = random.Random(0), LENGTHS[name]

    def turn(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(f"w{chance.randrange(40_000)}" for _ in range(words))}

    system = turn("system", shared)
    return [
        [system, turn("user", chance.randint(*question)), turn("assistant", chance.randint(*answer))]
        for _ in range(count)
    ]
