"""SGLang with NGRAM speculation on a CPU. This stands in for its compiled kernels, for drafts with no branch.

Which tokens are checked against the draft, the likeliest ones or sampled ones, is left to SGLang's own code.
"""

import copy
import os
import runpy
import sys
from pathlib import Path


def reconstruct_indices_from_tree_mask(mask, lengths, positions, index, next_token, next_sibling, requests, width):
    positions.view(requests, width)[:] = lengths[:, None] + torch.arange(width)
    index.view(-1)[:] = torch.arange(requests * width)
    next_token.view(requests, width)[:] = torch.tensor([*range(1, width), -1])
    next_sibling.fill_(-1)


def verify_tree_greedy_cpu(*, predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    accepted = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    accept_token_num[:] = accepted
    predicts[: target_predict.numel()] = target_predict.flatten()
    for row, count in enumerate(accepted.tolist()):
        accept_index[row, : count + 1] = retrive_index[row, : count + 1]


def assign_extend_cache_locs_cpu(rows, table, starts, ends, out, _):
    slots = torch.cat([table[row, start:end] for row, start, end in zip(rows, starts, ends, strict=True)])
    out[: len(slots)] = slots


def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, _):
    for row, start, own in zip(rows, starts, slots.split((ends - starts).tolist()), strict=True):
        table[row, start : start + len(own)] = own


def fill_accept_out_cache_loc_cpu(accept_index, slots, out):
    kept = slots[accept_index[accept_index >= 0]]
    out[: len(kept)] = kept


def copy_all_layer_kv_cache_cpu(*_):
    """Accepted tokens of a draft with no branch are in place already."""


def kernel_named(name, kernels=globals()):  # noqa: B008
    """SGLang imports more CPU kernels than it calls. Those are None."""
    if not name.endswith("_cpu"):
        raise AttributeError(name)
    return kernels.get(name)


def attend_to_drafts(backend):
    """The plain attention backend reads a draft as it reads a prompt's next chunk."""
    original = backend.forward_extend

    def forward_extend(self, q, k, v, layer, batch, *more, **named):
        if batch.forward_mode.is_target_verify():
            before = batch.seq_lens
            batch = copy.copy(batch)
            batch.extend_prefix_lens = before
            batch.extend_seq_lens = torch.full_like(before, batch.spec_info.draft_token_num)
            batch.seq_lens = before + batch.extend_seq_lens
        return original(self, q, k, v, layer, batch, *more, **named)

    backend.forward_extend = forward_extend


if __name__ == "__main__":
    os.environ["SGLANG_USE_CPU_ENGINE"] = "1"  # as in SGLang's own CPU build
    import sgl_kernel
    import torch

    sys.modules["sgl_kernel.speculative"] = sys.modules[__name__]
    sgl_kernel.__getattr__ = kernel_named

    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    attend_to_drafts(TorchNativeAttnBackend)
    runpy.run_path(str(Path(__file__).with_name("forking_sglang.py")), run_name="__main__")
