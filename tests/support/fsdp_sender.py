"""One rank of a trainer that sends a sharded model once, after the mistakes that trainers make."""

import datetime
import sys

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import rollout_service
from rollout_service import InvalidRequest, WeightsRefused
from rollout_service.weights.send import buckets, ranks
from tests.support import families
from tests.support.torch_ranks import join


def sharded(model):
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    for module in list(model.modules()):
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def make_mistakes(rollouts, start, version):
    model = sharded(families.trained(start, 8))
    with pytest.raises(WeightsRefused, match="not its own"):
        rollouts.update_weights(model, version - 1)
    with pytest.raises(InvalidRequest, match="The ranks send version"):
        rollouts.update_weights(model, version + rank)
    if rank == 0:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(InvalidRequest, match="Rank 1 did not join"):  # noqa: PT012
            patch.setattr(ranks, "ROLL_CALL", datetime.timedelta(seconds=1))
            rollouts.update_weights(model, version)
    distributed.barrier()
    if rank == 1:  # in an early bucket, and in a shard that rank 0 does not have
        model.model.embed_tokens.weight.data.to_local()[0, 0] = torch.nan
    with pytest.raises(WeightsRefused, match=r"embed_tokens\.weight has a NaN"):
        rollouts.update_weights(model, version)


if __name__ == "__main__":
    url, start, kind, version = *sys.argv[1:4], int(sys.argv[4])
    rank = join()
    buckets.BUCKET_BYTES = 50_000
    with rollout_service.connect(url) as rollouts:
        if kind == "adapter":
            weights = sharded(families.with_adapter(families.trained(start, 0), version))
        elif kind == "model":
            make_mistakes(rollouts, start, version)
            weights = sharded(families.trained(start, version))
        else:
            weights = ((name, each) for name, each in sharded(families.trained(start, version)).named_parameters())
        rollouts.update_weights(weights, version)
        assert rollouts.status().version == version
    distributed.barrier()
    distributed.destroy_process_group()
