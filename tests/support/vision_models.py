"""Tiny random models that see images, with a tokenizer of bytes, and what transformers itself makes of their inputs."""

import base64
import io
import json

import numpy as np
import PIL.Image
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.chat_models import save_chat_model

CONTEXT = 2048
_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": None,
    "rope_parameters": _ROPE,
}
_QWEN3 = {"head_dim": 32, "rope_parameters": _ROPE | {"mrope_section": [6, 5, 5], "mrope_interleaved": True}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}  # no matrix is square
_QWEN3_5 = {
    "head_dim": 32,
    "rope_parameters": _QWEN3["rope_parameters"] | {"partial_rotary_factor": 1.0},
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_TOWER = {"depth": 2, "hidden_size": 64, "num_heads": 2, "initializer_range": 0.1}
_MERGER = {"intermediate_size": 64, "out_hidden_size": 64}
_TOWER3 = _TOWER | _MERGER | {"num_position_embeddings": 64}
# The settings of the language model, and of the vision tower.
VISION_FAMILIES = {
    "qwen2_vl": ({}, _TOWER | {"embed_dim": 64, "in_chans": 3}),
    "qwen2_5_vl": ({}, _TOWER | _MERGER | {"fullatt_block_indexes": [1]}),
    "qwen3_vl": (_QWEN3, _TOWER3 | {"deepstack_visual_indexes": [0]}),
    # SGLang expects a level of the tower for each of this family's first three layers.
    "qwen3_vl_moe": (_QWEN3 | _EXPERTS, _TOWER3 | {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_5": (_QWEN3_5, _TOWER3),
    "qwen3_5_moe": (_QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 32}, _TOWER3),
}
_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


def save_vision_model(folder, family="qwen2_5_vl", seed=0, template="qwen2_5_vl"):
    save_chat_model(folder, template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<s>")
    tokenizer.save_pretrained(folder)
    text, tower = VISION_FAMILIES[family]
    config = transformers.CONFIG_MAPPING[family](
        text_config=_TEXT | text | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id},
        vision_config=dict(tower),
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in _TOKENS.items()},
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.lm_head.weight.data[tokenizer.eos_token_id] = 0  # so that responses are long
    model.save_pretrained(folder)
    if family == "qwen3_vl_moe":
        _publish_experts(folder)
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": config.vision_config.patch_size}
    if family.startswith("qwen3"):  # each as it is published
        settings |= {"size": {"shortest_edge": 4096, "longest_edge": 40000}}
        settings |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    else:
        settings |= {"min_pixels": 3136, "max_pixels": 40000}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def _publish_experts(folder):
    """Qwen's files have them transposed, and count them under another key."""
    weights, config = folder / "model.safetensors", folder / "config.json"
    tensors = {name: each.mT if ".experts." in name else each for name, each in load_file(weights).items()}
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, weights, {"format": "pt"})
    config.write_text(config.read_text().replace("num_local_experts", "num_experts"))


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def picture(seed, size=(90, 60), kind="PNG", **options):
    """A file of noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def url_of(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


class _WithoutVideos(transformers.Qwen2_5_VLProcessor):
    """The processor of videos needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        pass


def processed(folder, text, images):
    """What transformers' processor gives for a rendered text."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = _WithoutVideos(Qwen2VLImageProcessorPil.from_pretrained(folder), tokenizer, None)
    opened = [PIL.Image.open(io.BytesIO(image)) for image in images]
    return processor(text=[text], images=opened or None, return_tensors="pt")


def rendered(folder, messages, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True} | options)


@torch.no_grad()
def recomputed(model, tensors):
    """Each token's log-prob, from a batch's own tensors."""
    keys = ("input_ids", "attention_mask", "position_ids", "pixel_values", "image_grid_thw", "mm_token_type_ids")
    logits = model(**{key: tensors[key] for key in keys if key in tensors}, use_cache=False).logits
    logprobs = logits[:, :-1].log_softmax(-1).gather(2, tensors["input_ids"][:, 1:, None])[..., 0]
    return torch.nn.functional.pad(logprobs, (1, 0))


def largest_gap(model, tensors, version=0):
    made = tensors["versions"] == version
    return max((recomputed(model, tensors) - tensors["logprobs"])[made].abs().tolist(), default=0.0)
