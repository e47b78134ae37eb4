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
    "minimax": ["[e~["],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo3": ["<|endoftext|>", "<|im_end|>"],
    "phi3": ["<|endoftext|>", "<|end|>"],
    "phi4_mini": ["<|endoftext|>", "<|end|>"],
    "": ["<|im_end|>"],
}
# Families that TRL does not ship. These write calls and results as theirs do, and leave out the rest.
OWN_TEMPLATES = {
    "kimi_k2": (
        "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}"
        "{{ {'user': '<|im_user|>', 'assistant': '<|im_assistant|>'}.get(m.role, '<|im_system|>') }}"
        "{{ m.role }}<|im_middle|>{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}{{ '\\n' }}{% endif %}"
        "{{ m.content }}{% if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}"
        "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}"
        "<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
    ),
    "minimax": (
        "{{ tools | tojson if tools }}{% for m in messages %}]~b]{{ m.role }}:{{ m.content }}"
        "{% if m.tool_calls %}<minimax:tool_call>\n{% for call in m.tool_calls %}"
        '<invoke name="{{ call.function.name }}">\n{% for key, value in call.function.arguments.items() %}'
        '<parameter name="{{ key }}">{{ value if value is string else value | tojson }}</parameter>\n'
        "{% endfor %}</invoke>\n{% endfor %}</minimax:tool_call>{% endif %}[e~[{% endfor %}"
        "{% if add_generation_prompt %}]~b]assistant:{% endif %}"
    ),
}
_SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^<>\s]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>")
WORDS = ["the", "tide"]  # tokens that a scripted engine never samples, so encoding its text again would show


def save_chat_model(folder, family="qwen3", context=2**15, not_special=()):
    """`not_special` are added tokens that the tokenizer does not flag as special."""
    template = OWN_TEMPLATES.get(family) or (TEMPLATES / f"{family}.jinja").read_text()
    ends = next(ends for start, ends in ENDS.items() if family.startswith(start))
    tokens = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokens.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens.decoder = decoders.ByteLevel()
    tokens.add_special_tokens(["<s>", *ends, *(each for each in _SPECIAL.findall(template) if each not in not_special)])
    tokens.add_tokens([*WORDS, "<think>", "</think>", *not_special])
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
