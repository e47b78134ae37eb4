"""Turns a snapshot into the text that both the status page and `rollout-service status` show."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from rollout_service.core.report.snapshot import EngineState, Snapshot
from rollout_service.server.timeline import WINDOW_SECONDS


class Tile(Struct):
    name: str
    figure: str
    detail: str
    public_detail: str | None = None  # shown without the token, if `detail` may quote a sample


class EngineRow(Struct):
    number: int
    state: str
    ails: bool
    figures: str
    cause: str | None


class Figures(Struct, kw_only=True):
    """The tiles and engine rows of the status page, as of `time`, in seconds since the epoch."""

    time: float
    version: int
    tiles: list[Tile]
    fleet: str
    engines: list[EngineRow]  # those in trouble come first

    def redacted(self) -> "Figures":
        tiles = [replace(tile, detail=tile.public_detail or tile.detail) for tile in self.tiles]
        return replace(self, tiles=tiles, engines=[replace(engine, cause=None) for engine in self.engines])


def figures_of(snapshot: Snapshot, *, time: float, tokens_a_second: float | None) -> Figures:
    rows = [_row(number, engine) for number, engine in enumerate(snapshot.engines)]
    return Figures(
        time=time,
        version=snapshot.status.version,
        tiles=[
            _trainer(snapshot),
            _filling(snapshot),
            _reward(snapshot),
            _errors(snapshot),
            _groups(snapshot),
            _load(snapshot, tokens_a_second),
        ],
        fleet=describe_fleet(snapshot.engines),
        engines=sorted(rows, key=lambda row: (not row.ails, row.state == "slow")),
    )


def is_down(engine: EngineState) -> bool:
    """Whether an engine is down, dead or restarting after a failure. A first start has no cause, and is not down."""
    return engine.state in ("down", "dead") or (engine.state == "starting" and bool(engine.cause))


def ails(engine: EngineState) -> bool:
    return is_down(engine) or engine.state == "slow" or (engine.state == "needs_weights" and bool(engine.cause))


def describe_fleet(engines: list[EngineState]) -> str:
    """Counts the engines by state, as in `3 of 32 down, 29 serving`."""
    in_use = sorted(
        (engine for engine in engines if engine.state != "drained"), key=lambda e: (not is_down(e), not ails(e))
    )
    (first, count), *others = Counter("down" if is_down(engine) else engine.state for engine in in_use).items()
    parts = [f"{count} of {len(in_use)} {first}", *(f"{count} {state}" for state, count in others)]
    return ", ".join(parts).replace("needs_weights", "without the weights")


def _row(number: int, engine: EngineState) -> EngineRow:
    parts = []
    if engine.capacity:
        parts += [f"{engine.generating} samples with room for {engine.capacity}", f"{engine.scoring} being scored"]
    if engine.speed:
        parts.append(
            f"{engine.speed:,.0f} tokens/s a sample" if engine.speed >= 10 else f"{engine.speed:.2g} tokens/s a sample"
        )
    if engine.memory_use is not None:
        parts.append(f"KV memory {engine.memory_use:.0%}")
    if engine.version is not None:
        parts.append(f"version {engine.version}")
    return EngineRow(number=number, state=engine.state, ails=ails(engine), figures=", ".join(parts), cause=engine.cause)


def _trainer(snapshot: Snapshot) -> Tile:
    status = snapshot.status
    detail = f"Weights at version {status.version}. Full batches not yet acknowledged: {status.ready_batches}."
    return Tile("Trainer", f"Step {status.next_step}", detail)


def _filling(snapshot: Snapshot) -> Tile:
    budget = f"Resubmissions: {snapshot.budget_remaining} of {snapshot.budget_limit} left."
    if snapshot.activity == "finished":
        return Tile("Filling", "Nothing", f"The last batch was {snapshot.filling - 1}.")
    return Tile(
        "Filling", f"{snapshot.placed} of {snapshot.status.batch_groups} groups", f"Batch {snapshot.filling}. {budget}"
    )


def _reward(snapshot: Snapshot) -> Tile:
    rates = snapshot.rates
    if batch := snapshot.last_batch:
        before = batch.stats["reward_before_filter"]
        detail = f"Of batch {batch.step}, before filtering. After: {batch.stats['reward_after_filter']:.6g}."
        acceptance = batch.stats["acceptance_rate"]
    elif rates.reward_before_filter is not None and rates.acceptance is not None:
        before = rates.reward_before_filter
        detail = f"Of the last {rates.groups} groups, before filtering."
        acceptance = rates.acceptance
    else:
        return Tile("Reward", "None yet", "No group has been scored since the service started.")
    return Tile("Reward", f"{before:.6g}", f"{detail} Acceptance rate {acceptance:.0%}.")


def _errors(snapshot: Snapshot) -> Tile:
    rates = snapshot.rates
    if not rates.groups:
        figure = "None yet"
        detail = "No group has been scored since the service started."
    elif rates.episode_errors:
        figure = f"{_percent(sum(rates.episode_errors.values()))} of samples"
        detail = f"In the last {rates.groups} groups: {describe_errors(rates.episode_errors)}."
    else:
        figure = "None"
        detail = f"No sample of the last {rates.groups} groups ended in an error."
    if refused := snapshot.distributions.refused_requests:
        detail += f" Requests refused: {_listed(refused)}."
    return Tile("Errors", figure, detail)


def describe_errors(shares: Mapping[str, float]) -> str:
    """Lists samples' errors by cause, the commonest first, as in `25% timeout, 0.1% exit`."""
    return ", ".join(f"{_percent(shares[cause])} {cause}" for cause in sorted(shares, key=lambda each: -shares[each]))


def _percent(share: float) -> str:
    """Formats a share with three significant digits, so that a rare error does not read as 0%."""
    return f"{100 * share:.3g}%"


def _groups(snapshot: Snapshot) -> Tile:
    groups = dict(snapshot.status.groups)
    figure = f"{groups.pop('delivered')} delivered"
    detail = f"Of {groups.pop('issued')} issued: {_listed(groups)}."
    if rejected := snapshot.counts.get("rejected"):
        return Tile("Groups", figure, f"{detail} Rejected: {_listed(rejected)}.", public_detail=detail)
    return Tile("Groups", figure, detail)


def _load(snapshot: Snapshot, tokens_a_second: float | None) -> Tile:
    engines = snapshot.engines
    generating = sum(min(engine.generating, engine.capacity) for engine in engines)
    waiting = sum(engine.generating for engine in engines) - generating
    scoring = sum(engine.scoring for engine in engines)
    detail = f"{waiting} wait for room, and {scoring} for a score or an environment."
    if tokens_a_second is not None:
        detail += f" {tokens_a_second:,.0f} tokens/s in samples that ended in the last {WINDOW_SECONDS} s."
    return Tile("Samples", f"{generating} generating", detail)


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
