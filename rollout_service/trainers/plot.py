"""The reference trainer's plot. It needs the `plot` extra."""

from pathlib import Path

from rollout_service import Batch, Evaluation


def plot(batches: list[Batch], evaluations: list[Evaluation], path: Path) -> None:
    """Saves a chart of held-out reward, and of training reward before and after filtering."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    steps = [batch.step for batch in batches]
    versions = [evaluation.version for evaluation in evaluations]
    axes.plot(versions, [evaluation.mean_reward for evaluation in evaluations], "o-", label="held-out")
    axes.plot(steps, [batch.stats["reward_before_filter"] for batch in batches], label="before filtering")
    axes.plot(steps, [batch.stats["reward_after_filter"] for batch in batches], "--", label="after filtering")
    axes.set(xlabel="step", ylabel="mean reward", ylim=(0, 1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"The plot is in {path}")
