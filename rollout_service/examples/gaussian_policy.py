"""An engine of one's own: a Gaussian policy on a Gymnasium control task. It needs the extra `[control]`.

The network runs in bfloat16, and actions are drawn and kept in float32. Rounding one would make the trainer score
an action that was never taken.
"""

import os
import zlib
from pathlib import Path

import gymnasium
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file

HIDDEN_UNITS = 64


class Policy(torch.nn.Module):
    """A network of one hidden layer, from observations to a normal distribution over actions."""

    def __init__(self, observations: int, actions: int, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        first = torch.randn(HIDDEN_UNITS, observations, generator=generator)
        second = torch.randn(actions, HIDDEN_UNITS, generator=generator)
        self.first = torch.nn.Parameter(first.bfloat16() / observations)
        self.second = torch.nn.Parameter(second.bfloat16() / HIDDEN_UNITS**0.5)
        self.log_std = torch.nn.Parameter(torch.full((actions,), -1.0).bfloat16())

    def forward(self, observations: torch.Tensor) -> torch.distributions.Normal:
        # A matrix product may round differently for a batch than for one row. These sums do not.
        hidden = (observations.bfloat16()[..., None, :] * self.first).sum(-1).tanh()
        mean = (hidden[..., None, :] * self.second).sum(-1)
        return torch.distributions.Normal(mean.float(), self.log_std.float().exp())

    def save(self, folder: Path) -> Path:
        """Writes a folder for `model` or `update_weights`, and returns it."""
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.state_dict(), folder / "policy.safetensors")
        return folder


class GaussianPolicy:
    """The engine: it plays the task from a starting state that the prompt selects.

    `model` is a folder that `Policy.save` wrote, or `random`.
    """

    def __init__(self, model: str, task: str = "Pendulum-v1") -> None:
        self._task = gymnasium.make(task)
        self.load(model)

    def load(self, path: str) -> None:
        """Takes new weights. The service calls it for each update."""
        observations = gymnasium.spaces.flatdim(self._task.observation_space)
        actions = gymnasium.spaces.flatdim(self._task.action_space)
        self._policy = Policy(observations, actions)
        if path != "random":
            self._policy.load_state_dict(load_file(os.path.join(path, "policy.safetensors")))

    @torch.no_grad()
    def generate(self, prompt: str, seed: int, steps: int = 200) -> dict[str, torch.Tensor]:
        """Plays one episode. Each tensor has a row for each step."""
        observation, _ = self._task.reset(seed=zlib.crc32(prompt.encode()))
        generator = torch.Generator().manual_seed(seed)
        trace: dict[str, list[torch.Tensor]] = {"observations": [], "actions": [], "logprobs": [], "step_rewards": []}
        for _step in range(steps):
            seen = torch.tensor(observation, dtype=torch.float32)
            normal = self._policy(seen)
            action = normal.mean + normal.stddev * torch.randn(normal.mean.shape, generator=generator)
            observation, reward, terminated, truncated, _ = self._task.step(action.numpy().copy())
            trace["observations"].append(seen)
            trace["actions"].append(action)
            trace["logprobs"].append(normal.log_prob(action).sum())
            trace["step_rewards"].append(torch.tensor(float(reward)))
            if terminated or truncated:
                break
        return {name: torch.stack(rows) for name, rows in trace.items()}


def episode_return(tensors: dict[str, NDArray[np.float32]]) -> float:
    """The reward: the sum of the task's rewards over the episode."""
    return float(np.sum(tensors["step_rewards"], dtype=np.float64))
