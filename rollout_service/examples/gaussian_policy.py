"""An engine of one's own: a Gaussian policy on a Gymnasium control task. It needs the extra `[control]`.

The network runs in bfloat16, and actions are drawn and kept in float32. Rounding one would make the trainer score
an action that was never taken.
"""

import os
import zlib
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from safetensors.torch import load_file, save_file


class Policy(torch.nn.Module):
    def __init__(self, observations: int, actions: int, seed: int = 0) -> None:
        super().__init__()
        draw = torch.Generator().manual_seed(seed)
        self.first = torch.nn.Parameter(torch.randn(64, observations, generator=draw).bfloat16() / observations)
        self.second = torch.nn.Parameter(torch.randn(actions, 64, generator=draw).bfloat16() / 8)
        self.log_std = torch.nn.Parameter(torch.full((actions,), -1.0).bfloat16())

    def forward(self, observations: torch.Tensor) -> torch.distributions.Normal:
        # A matrix product may round differently for a batch than for one row. These sums do not.
        hidden = (observations.bfloat16()[..., None, :] * self.first).sum(-1).tanh()
        mean = (hidden[..., None, :] * self.second).sum(-1)
        return torch.distributions.Normal(mean.float(), self.log_std.float().exp())

    def save(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.state_dict(), folder / "policy.safetensors")
        return folder


class GaussianPolicy:
    """`model` is a folder that `Policy.save` wrote, or `random`. A prompt names the starting state."""

    def __init__(self, model: str, task: str = "Pendulum-v1") -> None:
        self._task = gymnasium.make(task)
        self._sizes = [
            gymnasium.spaces.flatdim(each) for each in (self._task.observation_space, self._task.action_space)
        ]
        self.load(model)

    def load(self, path: str) -> None:
        self._policy = Policy(*self._sizes)
        if path != "random":
            self._policy.load_state_dict(load_file(os.path.join(path, "policy.safetensors")))

    @torch.no_grad()
    def generate(self, prompt: str, seed: int, steps: int = 200) -> dict[str, Any]:
        observation, _ = self._task.reset(seed=zlib.crc32(prompt.encode()))
        draw = torch.Generator().manual_seed(seed)
        ended = False
        trace: list[tuple[torch.Tensor, ...]] = []
        while len(trace) < steps and not ended:
            seen = torch.tensor(observation, dtype=torch.float32)
            normal = self._policy(seen)
            action = normal.mean + normal.stddev * torch.randn(normal.mean.shape, generator=draw)
            observation, gain, terminated, truncated, _ = self._task.step(action.numpy().copy())
            trace.append((seen, action, normal.log_prob(action).sum(), torch.tensor(float(gain))))
            ended = terminated or truncated
        columns = map(torch.stack, zip(*trace, strict=True))
        return dict(zip(("observations", "actions", "logprobs", "step_rewards"), columns, strict=True))


def episode_return(tensors: dict[str, Any]) -> float:
    return float(np.sum(tensors["step_rewards"], dtype=np.float64))
