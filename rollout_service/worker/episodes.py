"""Plays each sample as its prompt set has it: in one turn, or with an environment."""

from rollout_service.config.schema import Config, EnvironmentConfig, PromptsConfig, SamplingConfig
from rollout_service.environments.pool import Environments
from rollout_service.model.dialogue import Dialogue
from rollout_service.model.files import NO_LIMIT
from rollout_service.worker.environment_episode import play_environment
from rollout_service.worker.messages import GenerateRequest
from rollout_service.worker.sampler import Sampler, TakeTurn
from rollout_service.worker.transcript import Branch, Episode


class Episodes:
    """It owns the processes of users' environments."""

    def __init__(self, config: Config, dialogue: Dialogue) -> None:
        self._config = config
        self._dialogue = dialogue
        self._environments = [Environments(config, index) for index in range(len(config.environment))]
        self.context = NO_LIMIT
        # Both are by evaluation, which is None for training.
        self._sampling: dict[str | None, SamplingConfig] = {None: config.sampling}
        self._sources: dict[tuple[str | None, str], PromptsConfig] = {(None, s.label): s for s in config.prompts}
        for entry in config.evaluations:
            changes = {} if entry.temperature is None else {"temperature": entry.temperature}
            self._sampling[entry.label] = config.sampling.model_copy(update=changes)
            self._sources[entry.label, entry.label] = entry

    async def start(self) -> None:
        """Imports users' code. Raises `ConfigError` if it cannot be used."""
        for environments in self._environments:
            await environments.start()

    async def play(self, wanted: GenerateRequest, seed: int, take_turn: TakeTurn) -> Episode:
        sampler = Sampler(
            wanted=wanted,
            seed=seed,
            source=self._sources[wanted.generate.evaluation, wanted.prompt.source],
            sampling=self._sampling[wanted.generate.evaluation],
            context=self.context,
            dialogue=self._dialogue,
            take_turn=take_turn,
        )
        player = self._config.player_of(wanted.prompt.source)
        if isinstance(player, EnvironmentConfig):
            return await play_environment(self._environments[self._config.environment.index(player)], player, sampler)
        response = await sampler.sample(wanted.prompt.ids, 0, sampler.sampling)
        branch = Branch(wanted.prompt.ids, response)
        return Episode(branches=[branch], completion=response.text, tagged=await sampler.with_tags(response.ids))

    async def close(self, seconds: float) -> None:
        """Gives the environments' `close` methods this long to finish, and ends the processes."""
        for environments in self._environments:
            await environments.settle(seconds / len(self._environments))
            environments.close()
