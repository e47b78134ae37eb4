"""A two-layer Llama with random weights and a vocabulary of words, made on the spot."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from tests.support.words import BOS, CONTEXT, EOS, WORDS

TEMPLATE = (
    "<s>{% for message in messages %} {{ message.role }} {{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %} assistant {% if think %}think {% endif %}{% endif %}"
)


def make_model(seed, hidden_size=64, context=CONTEXT):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=hidden_size,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=1,
        head_dim=64,
        max_position_embeddings=context,
        initializer_range=0.15,
        bos_token_id=BOS,
        eos_token_id=EOS,
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    model.lm_head.weight.data[:3] = 0  # special tokens are rare, so responses are long
    return model


def save_model(folder, seed, **options):
    make_model(seed, **options).save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate([*WORDS, "beyond"])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special).save_pretrained(folder)
    return folder


@torch.no_grad()
def recomputed(seed, prompt_ids, response_ids, temperature=1.0):
    """The log-probs that the model of this seed gives a response."""
    ids = torch.tensor([*prompt_ids, *response_ids]).long()
    logits = make_model(seed)(ids[None]).logits[0, len(prompt_ids) - 1 : -1] / temperature
    return logits.log_softmax(-1).gather(1, ids[len(prompt_ids) :, None])[:, 0].numpy()
