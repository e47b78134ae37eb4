"""A tiny, random Stable Diffusion 3 pipeline that SGLang's diffusion server loads. It runs in SGLang's environment.

save FOLDER...                       one pipeline in each. Only their transformers differ, as in training.
recompute BATCHES NOISE FOLDER...    the step log-probs that each pipeline gives saved batches, as JSON
"""

import json
import string
import sys

import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel, StableDiffusion3Pipeline
from transformers import (
    CLIPTextConfig,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
    T5Config,
    T5EncoderModel,
    T5Tokenizer,
)

CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation
WIDTH = 8  # of each CLIP encoder. SD3 joins the two, so T5 is twice as wide.
CHANNELS = 4


def clip() -> tuple[CLIPTokenizer, CLIPTextModelWithProjection]:
    # The end token comes last because CLIP may pool at the highest id.
    pieces = [*CHARACTERS, *(f"{character}</w>" for character in CHARACTERS), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = CLIPTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)}, merges=[], model_max_length=77
    )
    config = CLIPTextConfig(
        vocab_size=len(pieces),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        projection_dim=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=1,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return tokenizer, CLIPTextModelWithProjection(config)


def t5() -> tuple[T5Tokenizer, T5EncoderModel]:
    pieces = ["<pad>", "</s>", "<unk>", "\N{LOWER ONE EIGHTH BLOCK}", *CHARACTERS]
    tokenizer = T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=256)
    config = T5Config(
        vocab_size=len(pieces),
        d_model=2 * WIDTH,
        d_kv=WIDTH,
        d_ff=WIDTH,
        num_layers=1,
        num_heads=2,
        feed_forward_proj="gated-gelu",
    )
    return tokenizer, T5EncoderModel(config)


def vae() -> AutoencoderKL:
    # Four blocks shrink an image 8 times, as the real one does.
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(8,) * 4,
        latent_channels=CHANNELS,
        norm_num_groups=2,
        scaling_factor=1.5,
        shift_factor=0.06,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


def transformer() -> SD3Transformer2DModel:
    return SD3Transformer2DModel(
        sample_size=8,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=16,
        caption_projection_dim=32,
        joint_attention_dim=2 * WIDTH,
        pooled_projection_dim=2 * WIDTH,
        pos_embed_max_size=16,  # patches of 16 pixels: images of up to 256 x 256
    )


def save(folder, seed):
    torch.manual_seed(0)
    parts = {"vae": vae(), "scheduler": FlowMatchEulerDiscreteScheduler(shift=3.0)}
    for suffix, build in (("", clip), ("_2", clip), ("_3", t5)):
        parts[f"tokenizer{suffix}"], parts[f"text_encoder{suffix}"] = build()
    torch.manual_seed(seed)
    StableDiffusion3Pipeline(transformer=transformer(), **parts).save_pretrained(folder)


@torch.no_grad()
def step_log_probs(model, batch, noise_level):
    """For each sample and step of the "sde" sampler, the mean log-prob of the next latent's elements."""
    text, pooled = (batch[f"pos_cond_kwargs.{name}"] for name in ("encoder_hidden_states", "pooled_projections"))
    sigmas, columns = batch["sigmas"][0], []
    for step in range(len(sigmas) - 1):
        before, after = batch["latents"][:, step], batch["latents"][:, step + 1]
        velocity = model(before, text, pooled, batch["timesteps"][:, step]).sample
        sigma, dt = sigmas[step], sigmas[step + 1] - sigmas[step]
        rate = noise_level**2 * sigma / (1 - sigmas[max(step, 1)])  # the first sigma is 1
        mean = before + dt * (velocity + rate / (2 * sigma) * (before + (1 - sigma) * velocity))
        columns.append(torch.distributions.Normal(mean, (-dt * rate).sqrt()).log_prob(after).flatten(1).mean(1))
    return torch.stack(columns, 1).tolist()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["save", *folders]:
            for seed, folder in enumerate(folders):
                save(folder, seed)
        case ["recompute", file, noise, *folders]:
            models = [SD3Transformer2DModel.from_pretrained(folder, subfolder="transformer") for folder in folders]
            print(json.dumps([[step_log_probs(m, batch, float(noise)) for batch in torch.load(file)] for m in models]))
