"""All of a run's rewards, weighed into one."""

from rollout_service import wire
from rollout_service.config.schema import Config
from rollout_service.rewards.jobs import RewardCall
from rollout_service.rewards.sandbox import Sandbox


class Scorer:
    def __init__(self, config: Config) -> None:
        self._entries = config.rewards
        self._sandboxes = [Sandbox(config, index) for index in range(len(config.rewards))]

    @property
    def needs_answer(self) -> bool:
        return any(sandbox.needs_answer for sandbox in self._sandboxes)

    async def start(self) -> None:
        for sandbox in self._sandboxes:
            await sandbox.start()

    async def score(self, call: RewardCall) -> tuple[float, dict[str, float]]:
        """Returns the reward, and the unweighted scores by name. Raises `CallFailed`."""
        payload, reward = wire.encode(call), 0.0
        scores = dict.fromkeys((entry.label for entry in self._entries), 0.0)
        for entry, sandbox in zip(self._entries, self._sandboxes, strict=True):
            named = await sandbox.call(payload)
            scores[entry.label] = named.pop("reward")
            reward += entry.weight * scores[entry.label]
            scores |= {f"{entry.label}.{name}" if name in scores else name: value for name, value in named.items()}
        return reward, scores

    def close(self) -> None:
        for sandbox in self._sandboxes:
            sandbox.close()
