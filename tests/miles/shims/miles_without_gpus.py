"""Lets Miles's FSDP backend and engine actor run on a CPU, beside a released SGLang.

Miles has no setting for its device. So a few names are replaced in memory, each as its module is imported. None of them
takes part in rewards, advantages, the split of a batch, or the weighing of the loss.
"""

import dataclasses
import functools
import importlib.abc
import importlib.machinery
import os
import sys
import types


def _stub(name, **members):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members)


def _cpu_for_cuda(_):
    import torch
    import torch.distributed.device_mesh as meshes

    quiet = ["empty_cache", "memory_allocated", "memory_reserved", "set_device", "set_rng_state_all", "synchronize"]
    vars(torch.cuda).update({name: lambda *_: 0 for name in quiet})  # dynamo refuses one function under two names
    vars(torch.cuda).update(current_device=lambda: "cpu", mem_get_info=lambda _=None: (0, 0), get_rng_state_all=list)
    for kind in (torch.Tensor, torch.nn.Module):
        kind.cuda = kind.cpu
    on_device = meshes.init_device_mesh
    meshes.init_device_mesh = lambda device_type, *shape, **options: on_device("cpu", *shape, **options)


def _float32(precision):
    """Miles offers only 16-bit types, whose rounding would hide a small error in the log-probs."""
    import torch

    def widen(policy, *_):
        return dataclasses.replace(policy, param_dtype=torch.float32)

    precision.register_precision_policy(precision.PrecisionPolicyHook("float32", lambda *_: True, widen))


def _torch_for_megatron(_):
    """The FSDP backend takes its cross-entropy from Megatron."""
    from torch.nn.functional import cross_entropy

    def unfused(logits, targets, _group):
        return cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none").view_as(targets)

    _stub("megatron.core.fusions.fused_cross_entropy", fused_vocab_parallel_cross_entropy=unfused)


def _trainer_joins_by_gloo(updates):
    with_backend = updates.init_process_group
    updates.init_process_group = lambda **options: with_backend(**options | {"backend": "gloo"})


def _engine_on_released_sglang(engine):
    """SGLang 1.0's `ServerArgs` is a msgspec struct, where Miles expects a dataclass. The engine joins by gloo."""
    from msgspec import structs

    engine.dataclasses = structs  # Miles calls only `fields`
    with_backend = engine.SGLangEngine.init_weights_update_group

    def init_weights_update_group(self, *place, backend):
        return with_backend(self, *place, backend="gloo")

    engine.SGLangEngine.init_weights_update_group = init_weights_update_group


def _engine_sends_admin_key(engine):
    """SGLang 1.0 takes updates only with its admin key, and Miles sends none."""
    import requests

    def with_key(request):
        request.headers["Authorization"] = f"Bearer {os.environ['SGLANG_ADMIN_API_KEY']}"
        return request

    def session():
        made = requests.Session()
        made.auth = with_key
        return made

    keyed = {verb: functools.partial(getattr(requests, verb), auth=with_key) for verb in ("get", "post")}
    engine.requests = types.SimpleNamespace(**vars(requests) | keyed | {"Session": session})


def _flag_that_sglang_dropped(arguments):
    add_flags = arguments.add_sglang_arguments

    def add_sglang_arguments(parser):
        parser.set_defaults(sglang_enable_dp_attention=False)
        return add_flags(parser)

    arguments.add_sglang_arguments = add_sglang_arguments


def _module_that_sglang_dropped(_):
    _stub("sglang.srt.entrypoints.openai.encoding_dsv4")


# Each runs once the module of that name has.
_SHIMS = {
    "miles": [_module_that_sglang_dropped],
    "miles.backends.fsdp_utils.adaptations.precision": [_float32],
    "miles.backends.fsdp_utils.update_weight_utils": [_trainer_joins_by_gloo],
    "miles.backends.sglang_utils.arguments": [_flag_that_sglang_dropped],
    "miles.backends.sglang_utils.sglang_engine": [_engine_on_released_sglang, _engine_sends_admin_key],
    "miles.backends.training_utils": [_cpu_for_cuda],
    "miles.backends.training_utils.loss_hub.math_utils": [_torch_for_megatron],
}


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        for shim in _SHIMS[self.name]:
            shim(module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _SHIMS else None
        if spec:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
