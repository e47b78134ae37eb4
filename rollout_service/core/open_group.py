"""The core's record of a group from its admission until all its samples are scored."""

from dataclasses import dataclass, field

from rollout_service.core.messages import EpisodeError, Revision, Scored


@dataclass(slots=True, eq=False, kw_only=True)
class OpenGroup:
    """A group that is being generated, for training or an evaluation. Its last five fields change as samples end."""

    group_id: int
    row: int
    seeds: list[int]  # one for each sample
    lineage: int
    least_version: int  # the current one when it was admitted, so none of its tokens is older
    evaluation: str | None = None  # the name of its held-out set, or None for training
    max_new_tokens: int | None = None  # None for the config's
    results: dict[int, Scored] = field(default_factory=dict)  # by sample, in order of arrival
    attempts: set[int] = field(default_factory=set)  # of its samples that are at a worker
    cancelled: bool = False
    generated_tokens: int = 0  # in turns that have ended, also those of samples that were then lost
    revisions: dict[int, Revision] = field(default_factory=dict)  # by attempt

    @property
    def complete(self) -> bool:
        """Whether every sample has been scored."""
        return len(self.results) == len(self.seeds)

    @property
    def lengths(self) -> list[int]:
        """The response lengths of the samples that have been scored."""
        return [result.tokens for result in self.results.values()]

    @property
    def error_of_all(self) -> EpisodeError | None:
        """The first sample's error, if every sample of this complete group has one."""
        error = self.results[0].error
        return error if error and all(result.error for result in self.results.values()) else None

    def revise(self, result: Scored) -> Revision:
        """Returns the sample's revision, for the caller to change."""
        return self.revisions.setdefault(result.attempt, Revision(result.reward))

    def in_order(self) -> list[Scored]:
        """Returns a complete group's results, in the order of its seeds."""
        return [self.results[index] for index in range(len(self.seeds))]

    def lower_missing_scores(self) -> None:
        """Lowers each missing score to the group's worst, where that is a penalty, so that breaking off never pays.

        Under a negative coefficient, the worst score is the highest.
        """
        results = self.results.values()
        for result in results:
            if not result.missing:
                continue
            for name, coefficient in result.missing.items():
                scores = [each.scores[name] for each in results if name in each.scores]
                worst = min(scores) if coefficient > 0 else max(scores)
                if coefficient * worst < min(coefficient * result.scores[name], 0):
                    result.reward += coefficient * (worst - result.scores[name])
                    result.scores[name] = worst
                    revision = self.revise(result)
                    revision.reward = result.reward
                    revision.scores[name] = worst
