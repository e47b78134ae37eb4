"""Models that have only a tokenizer of bytes and a chat template, as TRL ships one for each family."""

import importlib.util
import json
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollout_service.model.dialogue import Dialogue
from rollout_service.model.files import inspect_model
from tests.support.world import config_of

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
# The tokens with which each family's models end a turn. The first is the tokenizer's EOS.
ENDS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo3": ["<|endoftext|>", "<|im_end|>"],
    "phi3": ["<|endoftext|>", "<|end|>"],
    "phi4_mini": ["<|endoftext|>", "<|end|>"],
    "": ["<|im_end|>"],
}
_SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^<>\s]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>")
WORDS = ["the", "tide"]  # tokens that a scripted engine never samples, so encoding its text again would show


def save_chat_model(folder, family="qwen3", context=2**15):
    template = (TEMPLATES / f"{family}.jinja").read_text()
    ends = next(ends for start, ends in ENDS.items() if family.startswith(start))
    tokens = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokens.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens.decoder = decoders.ByteLevel()
    tokens.add_special_tokens(["<s>", *ends, *_SPECIAL.findall(template)])
    tokens.add_tokens([*WORDS, "<think>", "</think>"])
    folder.mkdir(parents=True, exist_ok=True)
    tokens.save(str(folder / "tokenizer.json"))
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": ends[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"chat_template": template}))
    config = {"model_type": "llama", "vocab_size": tokens.get_vocab_size(), "max_position_embeddings": context}
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": list(map(tokens.token_to_id, ends))}))
    return folder


def dialogue_of(folder, **settings):
    """And the prompt set to use it with."""
    config = config_of(model=str(folder), **settings)
    return Dialogue(config, inspect_model(str(folder))), config.prompts[0]
