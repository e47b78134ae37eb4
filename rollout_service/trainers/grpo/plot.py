"""The reference trainer's plot. It needs the `plot` extra."""

from pathlib import Path

from rollout_service import Evaluation
from rollout_service.records import BatchStats


def plot(stats: dict[int, BatchStats], evaluations: list[Evaluation], path: Path) -> None:
    """Saves a chart of held-out reward, and of training reward before and after filtering."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    steps = list(stats)
    versions = [evaluation.version for evaluation in evaluations]
    axes.plot(versions, [evaluation.mean_reward for evaluation in evaluations], "o-", label="held-out")
    for each in evaluations:
        if each.failed or each.skipped or each.episode_errors:
            unscored = f"{each.failed} failed\n{each.skipped} skipped\n{each.episode_errors} with errors"
            axes.annotate(unscored, (each.version, each.mean_reward), (0, 6), textcoords="offset points", size=7)
    axes.plot(steps, [stats[step]["reward_before_filter"] for step in steps], label="before filtering")
    axes.plot(steps, [stats[step]["reward_after_filter"] for step in steps], "--", label="after filtering")
    axes.set(xlabel="step", ylabel="mean reward", ylim=(0, 1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"The plot is in {path}")
