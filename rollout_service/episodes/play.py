"""Plays each sample as its set is configured: as a single turn, with an environment, or by an agent."""

import asyncio
import functools
import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from rollout_service.config.players import AgentConfig, EnvironmentConfig
from rollout_service.config.prompts import PromptsConfig
from rollout_service.config.sampling import SamplingConfig
from rollout_service.config.schema import Config
from rollout_service.episodes.agents.exchange import ApiError
from rollout_service.episodes.agents.player import AgentPlayer
from rollout_service.episodes.environments.player import EnvironmentPlayer
from rollout_service.episodes.images import EpisodeImages, ImageLoader
from rollout_service.episodes.messages import GenerateRequest
from rollout_service.episodes.player import Player
from rollout_service.episodes.sampler import Sampler, TakeTurn
from rollout_service.episodes.transcript import Branch, Episode
from rollout_service.errors import ConfigError, open_files_advice
from rollout_service.model.dialogue import Dialogue, UnusableMessages
from rollout_service.model.files import NO_LIMIT
from rollout_service.usercode.output import OutputLog
from rollout_service.usercode.shortages import shortage_monitor, spare_files

# Open files. In the worker, an episode needs its keeper's lifeline, and two requests at once, each with a connection to
# the engine. In a process that episodes share, it needs the pipes of a command or of an MCP server.
FILES_FOR_AN_EPISODE = 6
_log = logging.getLogger(__name__)


class Episodes:
    """Plays one worker's samples, and owns its environments and agents. `address` is how other machines reach it."""

    def __init__(self, config: Config, dialogue: Dialogue, *, agent_log: Path | None, address: str) -> None:
        self._config = config
        self._dialogue = dialogue
        self.image_loader = ImageLoader(dialogue)
        log = OutputLog(agent_log) if agent_log else None  # environments print there too
        self._players: list[Player] = [
            EnvironmentPlayer(config, index, log) for index in range(len(config.environment))
        ]
        self._players += [
            AgentPlayer(
                config, entry, log=log, address=address, takes_images=bool(dialogue.vision), on_refusal=self._count
            )
            for entry in config.agent
        ]
        self._most_episodes = max(spare_files() // FILES_FOR_AN_EPISODE, 1)
        self._episode_slots = asyncio.Semaphore(self._most_episodes)
        shortage_monitor()  # which watches from now on
        self.context = NO_LIMIT
        self.refusals = Counter[str]()  # of agents' requests, by reason, until the runner has reported them
        self.on_refusal: Callable[[ApiError], None] = lambda _: None
        # Both are by evaluation, which is None for training, and by set.
        self._sources: dict[tuple[str | None, str], PromptsConfig] = {(None, s.label): s for s in config.prompts}
        self._sources |= {(entry.label, entry.label): entry for entry in config.evaluations}
        self._sampling = {key: config.sampling_of(source) for key, source in self._sources.items()}
        pairs = list(zip(config.players, self._players, strict=True))
        self._player_of = {
            name: player for _, name in self._sources for entry, player in pairs if entry is config.player_of(name)
        }

    async def start(self) -> None:
        """Imports users' code. Raises `ConfigError` if it cannot be used."""
        for each in self._players:
            await each.start()
        for source in self._sources.values():
            player = self._config.player_of(source.label)
            if isinstance(player, AgentConfig):
                await asyncio.to_thread(self._try_template, source)
            has_tools = isinstance(player, EnvironmentConfig) and player.tools and not self._config.parser
            if has_tools and (cause := await asyncio.to_thread(self._dialogue.why_no_tools, source)):
                raise ConfigError(f"environment: it has tools, but {cause}.")

    def turns_at_once(self, capacity: int) -> int:
        """Returns an engine's capacity, or less if the limit on open files leaves too few connections for that."""
        most = 2 * self._most_episodes if self._config.players else spare_files()
        if most < capacity:
            _warn_of_the_limit("requests", most)
        return min(most, capacity)

    def sampling_of(self, wanted: GenerateRequest) -> SamplingConfig:
        """Returns the sampling settings of a group's set, with the token limit that the group was admitted under."""
        sampling = self._sampling[wanted.generate.evaluation, wanted.prompt.source]
        limit = wanted.generate.max_new_tokens
        return sampling.model_copy(update={"max_new_tokens": limit}) if limit else sampling

    async def play(self, wanted: GenerateRequest, seed: int, take_turn: TakeTurn) -> Episode:
        """Plays one sample. `take_turn` is called for each of the model's turns."""
        source = self._sources[wanted.generate.evaluation, wanted.prompt.source]
        sampler = Sampler(
            wanted=wanted,
            seed=seed,
            source=source,
            sampling=self.sampling_of(wanted),
            context=self.context,
            dialogue=self._dialogue,
            images=EpisodeImages(self.image_loader, wanted, source),
            take_turn=take_turn,
        )
        if player := self._player_of.get(source.label):
            if self._episode_slots.locked():
                _warn_of_the_limit("episodes", self._most_episodes)
            async with self._episode_slots:
                return await player.play(sampler)
        images = [] if wanted.prompt.image_files is None else await sampler.images.of_the_row()
        response = await sampler.sample(wanted.prompt.ids, 0, sampler.sampling, images)
        branch = Branch(wanted.prompt.ids, response, images=images)
        tagged = await sampler.with_tags(wanted.prompt.ids, response)
        return Episode(branches=[branch], completion=response.text, tagged=tagged)

    async def close(self, seconds: float) -> None:
        """Gives the environments' `close` methods this long to finish, and ends the processes."""
        for player in self._players:
            await player.close(seconds / max(len(self._config.environment), 1))

    def _count(self, refusal: ApiError) -> None:
        self.refusals[refusal.reason] += 1
        self.on_refusal(refusal)

    def _try_template(self, source: PromptsConfig) -> None:
        """Checks that the chat template can render an agent's messages, and so loads the tokenizer ahead of time."""
        try:
            self._dialogue.agents_opening([{"role": "user", "content": ""}], source, [])
        except UnusableMessages as error:
            raise ConfigError(f"agent: its messages {error}.") from None
        self._dialogue.parser(source)


@functools.cache
def _warn_of_the_limit(what: str, most: int) -> None:
    """Warns, once, that the limit on open files holds the engine back."""
    _log.warning("Each engine is kept to %d %s at once. %s.", most, what, open_files_advice())
