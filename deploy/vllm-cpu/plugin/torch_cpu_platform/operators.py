"""The C++ operators that vLLM's standalone CPU runner calls, written in torch. Their callers are in `vllm/_cpu_ops.py`.

A batch has one *row* for each request, and its tokens lie in one flat array: row `i` has those from `bounds[i]` up to
`bounds[i + 1]`. `states[i]` is that request's index in the runner's lasting tables.

Left out: speculative decoding, logit bias, `min_tokens`, ALiBi, attention sinks and soft caps, and images.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def install() -> None:
    """Puts the operators where vLLM looks for its compiled ones."""
    operators = {
        "init_cpu_memory_env": lambda *_: None,  # binds memory to a NUMA node
        "get_scheduler_metadata": lambda *_: torch.empty(0),  # divides attention among threads
        "cpu_attn_reshape_and_cache": write_cache,
        "cpu_attention_with_kv_cache": attend,
        "gather_block_table_cpu": gather_blocks,
        "compute_slot_mapping_cpu": locate_in_cache,
        "prepare_pos_seq_lens_cpu": fill_positions,
        "prepare_prefill_inputs_cpu": fill_prompt_tokens,
        "combine_sampled_and_draft_tokens_cpu": fill_sampled_tokens,
        "get_prompt_logprobs_token_ids_cpu": next_prompt_tokens,
        "gumbel_sample_cpu": draw,
        "post_update_cpu": record_step,
    }
    for name, function in operators.items():
        setattr(torch.ops._C, name, function)  # noqa: SLF001


def _tokens_of(states: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Returns, for each token of the batch, its request's index and its offset within its row."""
    counts = bounds[: len(states) + 1].diff().long()
    owners = states.long().repeat_interleave(counts)
    return owners, torch.arange(len(owners)) - bounds[: len(states)].repeat_interleave(counts)


def write_cache(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: object) -> None:
    """Stores keys and values in caches of the shape `[blocks, heads, block size, head size]`. Padding has slot -1."""
    real = torch.where(slots >= 0)[0]
    block_size = key_cache.size(2)
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache.transpose(1, 2)[slots[real] // block_size, slots[real] % block_size] = new[real]


def attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    bounds: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    alibi: Tensor | None,
    window: int,
    block_table: Tensor,
    soft_cap: float,
    _schedule: Tensor,
    sinks: Tensor | None,
    *_: object,
) -> None:
    """Computes causal attention over the paged cache, one request at a time."""
    if not causal or soft_cap or alibi is not None or sinks is not None:
        raise NotImplementedError("This CPU platform has only plain causal attention, with or without a window.")
    _, heads, block_size, head_size = key_cache.shape
    starts = bounds.tolist()
    for blocks, length, start, end in zip(block_table, lengths.tolist(), starts, starts[1:], strict=False):
        if start == end:
            continue
        used = blocks[: (length + block_size - 1) // block_size].long()
        keys = key_cache[used].transpose(0, 1).reshape(1, heads, -1, head_size)[:, :, :length]
        values = value_cache[used].transpose(0, 1).reshape(1, heads, -1, head_size)[:, :, :length]
        visible = None
        if end - start > 1 or 0 < window < length:
            distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
            visible = (distance >= 0) & (distance < (window if window > 0 else length))
        queries = query[None, start:end].transpose(1, 2)
        attended = scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        output[start:end] = attended[0].transpose(0, 1)


def gather_blocks(block_table: Tensor, batch_table: Tensor, states: Tensor, block_counts: Tensor, _rows: int) -> None:
    """Copies each request's cache blocks into its row."""
    states = states.long()
    in_use = torch.arange(block_table.size(1)) < block_counts[states, None]
    batch_table[: len(states)] = block_table[states] * in_use


def locate_in_cache(
    block_table: Tensor,
    slots: Tensor,
    states: Tensor,
    bounds: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    """Gives each token of the batch its slot in the KV cache."""
    slots[:] = padding
    if enabled:
        owners, _ = _tokens_of(states, bounds)
        at = positions[: len(owners)]
        slots[: len(owners)] = block_table[owners, at // block_size].long() * block_size + at % block_size


def fill_positions(states: Tensor, bounds: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor) -> None:
    """Gives each token its position, and each row its length after this step."""
    owners, offsets = _tokens_of(states, bounds)
    positions[: len(owners)] = computed[owners] + offsets
    lengths[: len(states)] = computed[states.long()] + bounds[: len(states) + 1].diff()
    lengths[len(states) :] = 0


def fill_prompt_tokens(
    inputs: Tensor,
    _for_drafts: Tensor,
    states: Tensor,
    bounds: Tensor,
    tokens: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """Fills in the inputs of the rows that are still reading their prompts."""
    owners, offsets = _tokens_of(states, bounds)
    reading = torch.where(computed[owners] < prefill_lengths[owners])[0]
    inputs[reading] = tokens[owners[reading], (computed[owners] + offsets)[reading]].to(inputs.dtype)


def fill_sampled_tokens(
    inputs: Tensor,
    states: Tensor,
    last_sampled: Tensor,
    bounds: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    _drafts: Tensor,
    _logit_bounds: Tensor,
    logit_count: int,
    *_: object,
) -> Tensor:
    """Fills in the input of each row that is generating. Returns the index of each row's last token."""
    if logit_count != len(states):
        raise NotImplementedError("This CPU platform has no speculative decoding.")
    states = states.long()
    last = bounds[1 : len(states) + 1].long() - 1
    generating = lengths[: len(states)] > prefill_lengths[states]
    inputs[last[generating]] = last_sampled.view(-1)[states[generating]].to(inputs.dtype)
    return last


def next_prompt_tokens(count: int, bounds: Tensor, states: Tensor, computed: Tensor, tokens: Tensor) -> Tensor:
    """Returns the token that follows each input, whose log-prob a teacher gives."""
    owners, offsets = _tokens_of(states, bounds)
    following = torch.zeros(count, dtype=torch.long)
    following[: len(owners)] = tokens[owners, (computed[owners] + offsets + 1).clamp(max=tokens.size(1) - 1)]
    return following


def draw(
    logits: Tensor,
    states: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *_: object,
) -> Tensor:
    """Draws a token for each row by the Gumbel-max trick. As on a GPU, the noise depends only on seed and position."""
    scores = logits.to(torch.float64, copy=True)
    for row, state, position in zip(scores, states.tolist(), positions.tolist(), strict=True):
        if temperature := float(temperatures[state]):
            if apply_temperature:
                row /= temperature
            generator = np.random.default_rng([int(seeds[state]) % 2**64, position])
            row -= torch.from_numpy(generator.standard_exponential(len(row))).log_()
    return scores.argmax(dim=1)


def record_step(
    states: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    bounds: Tensor | None,
    tokens: Tensor,
    total_lengths: Tensor,
) -> None:
    """Writes a step's outcome into the lasting tables. A row whose state is negative is skipped."""
    rows = torch.where(states >= 0)[0]
    inputs = 0 if bounds is None else bounds.diff()[rows]
    computed[states[rows].long()] += (inputs - rejected_counts[rows]).to(computed.dtype)
    rows = rows[sampled_counts[rows] > 0]  # one in the middle of its prompt has drawn nothing
    owners, new = states[rows].long(), sampled[rows, 0]
    last_sampled.view(-1)[owners] = new.to(last_sampled.dtype)
    tokens[owners, total_lengths[owners].long()] = new.to(tokens.dtype)
    total_lengths[owners] += 1
    if token_counts is not None:
        token_counts[owners, new.long()] += 1
