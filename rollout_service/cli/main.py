"""Parses the command line and runs a command. Each is imported only then, since they need very different libraries."""

import argparse
import contextlib
import io
import logging
import sys
from collections.abc import Callable
from pathlib import Path

from rollout_service.actors import ray_environment
from rollout_service.cli.terminal import show_error
from rollout_service.config.loading import load_config, load_http_config
from rollout_service.config.variables import exempt_loopback, unseal
from rollout_service.errors import ConfigError, RolloutError
from rollout_service.model.tokenizer import hide_torch

_INTERRUPTED = 130  # the shell's code for Ctrl-C


def main() -> int:
    """Runs the command in `sys.argv`, and returns its exit code."""
    parser = _parser()
    arguments, rest = parser.parse_known_args()  # overrides may stand after options too
    for word in rest:
        if word.startswith("-"):
            parser.error(f"unknown option {word}. Settings are given as key=value, as in batch.groups=4")
    return exit_code_of(lambda: _dispatch(arguments, [*getattr(arguments, "overrides", ()), *rest]))


def exit_code_of(command: Callable[[], int]) -> int:
    """Sets up the process, runs a command, and prints any error that it raises."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8
    logging.basicConfig(format="%(message)s")
    try:
        unseal()
        exempt_loopback()
        return command()
    except RolloutError as error:
        return show_error(error)
    except KeyboardInterrupt:
        return _INTERRUPTED


def _dispatch(arguments: argparse.Namespace, overrides: list[str]) -> int:
    if arguments.command in ("status", "steer", "add-rows", "add-engine", "drain-engine"):
        return _operate(arguments, overrides)
    if arguments.command == "view":
        from rollout_service.cli.view import view

        return view(arguments.run_dir.expanduser(), load_http_config(overrides))
    if arguments.command == "selftest":
        return _selftest(arguments.config, overrides)
    config = load_config(arguments.config, overrides)
    if arguments.command == "verify":
        from rollout_service.cli.verify import verify

        return verify(
            config,
            source=arguments.samples,
            weights=arguments.weights,
            version=arguments.version,
            limit=arguments.limit,
        )
    hide_torch()  # only verify and selftest run a model in this process
    if arguments.command == "check":
        from rollout_service.cli.check import check, given_completions

        return check(config, given_completions(arguments.completion, arguments.completions, arguments.prompt_id))
    if arguments.rejected and not arguments.out:
        raise ConfigError("--rejected adds rejected groups to an export, so it needs --out.")
    ray_environment.confine()  # before Ray is imported
    from rollout_service.cli.run import run

    return run(config, batches=arguments.batches, out=arguments.out, rejected=arguments.rejected, quiet=arguments.quiet)


def _selftest(source: str | None, overrides: list[str]) -> int:
    from rollout_service.cli.selftest.command import selftest

    if source and "=" in source and not Path(source).is_file():  # with no config, the first override takes its place
        return selftest(None, [source, *overrides])
    return selftest(source, overrides)


def _operate(arguments: argparse.Namespace, overrides: list[str]) -> int:
    from rollout_service.cli import operate

    if overrides:
        raise ConfigError(f"{arguments.command} takes no {overrides[0]!r}.")
    if arguments.command == "status":
        return operate.status(arguments.url)
    if arguments.command == "steer":
        return operate.steer(arguments.url, arguments.weight, arguments.max_new_tokens)
    if arguments.command == "add-rows":
        return operate.add_rows(arguments.url, arguments.file, arguments.set)
    if arguments.command == "add-engine":
        return operate.add_engine(arguments.url, arguments.server)
    return operate.drain_engine(arguments.url, arguments.engine)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rollout-service", description="The rollout layer for RL post-training.")
    commands = parser.add_subparsers(dest="command", required=True)

    # The commands that take a config.
    run = commands.add_parser("run", help="serve batches to a trainer, or make some without one")
    check = commands.add_parser("check", help="validate the config, prompts and rewards; starts no engine")
    verify = commands.add_parser("verify", help="recompute delivered log-probs with transformers, and explain any gap")
    selftest = commands.add_parser("selftest", help="try generation, weight updates and memory release on this machine")
    selftest.add_argument("config", nargs="?", help="a YAML file (default: a tiny model that is made on the spot)")
    for command in (run, check, verify):
        command.add_argument("config", help="a YAML file, or `demo`")
    for command in (run, check, verify, selftest):
        command.add_argument("overrides", nargs="*", metavar="key=value", help="as in batch.groups=4")
    run.add_argument("--batches", type=_positive, metavar="N", help="make N batches with no trainer, then stop")
    run.add_argument("--out", type=Path, metavar="DIR", help="write the batches to DIR as Parquet, with no trainer")
    run.add_argument("--rejected", action="store_true", help="write rejected groups too")
    run.add_argument("--quiet", action="store_true", help="show no progress")
    check.add_argument("--completion", action="append", default=[], metavar="TEXT", help="score it; may be repeated")
    check.add_argument("--completions", type=Path, metavar="FILE", help="score JSON lines of prompt_id and completion")
    check.add_argument("--prompt-id", metavar="SET:N", help="the completions' prompt (default: the first)")
    verify.add_argument("--samples", required=True, metavar="URL|DIR", help="a running service, or an export")
    verify.add_argument("--weights", metavar="DIR", help="the checkpoint to compare with (default: the model)")
    verify.add_argument("--version", type=int, help="its version (default: start_step, or with --weights the newest)")
    verify.add_argument("--limit", type=_positive, default=64, metavar="N", help="how many samples (default: 64)")

    view = commands.add_parser("view", help="serve the status page of a run that has stopped")
    view.add_argument("run_dir", type=Path)
    view.add_argument("overrides", nargs="*", metavar="key=value", help="http.port (default: a free one), http.host")

    # The commands that speak to a running service.
    status = commands.add_parser("status", help="print what the status page shows")
    steer = commands.add_parser("steer", help="change the sets' mixing ratios or max_new_tokens in a running service")
    rows = commands.add_parser("add-rows", help="add a file's rows to a set of a running service")
    add = commands.add_parser("add-engine", help="start one more engine in a running service, or attach one")
    drain = commands.add_parser("drain-engine", help="let an engine finish its samples, then remove it")
    for command in (status, steer, rows, add, drain):
        command.add_argument("url", help="the service's address, or its run_dir")
    for flag, kind, metavar, text in (
        ("--weight", _mixing_ratio, "SET=WEIGHT", "0 switches the set off; may be repeated"),
        ("--max-new-tokens", _limit, "[SET=]N", "for one training set, or for all; may be repeated"),
    ):
        steer.add_argument(flag, type=kind, action="append", default=[], metavar=metavar, help=text)
    rows.add_argument("file", type=Path, help="in any format of a prompt file, with the fields of the set's own")
    rows.add_argument("--set", metavar="NAME", help="needed if the run has several")
    add.add_argument("server", nargs="?", help="the server's address, if the run's engines are attached")
    drain.add_argument("engine", type=int, help="its number, as `status` shows it")
    return parser


def _mixing_ratio(text: str) -> tuple[str, float]:
    name, _, ratio = text.rpartition("=")
    if name:
        with contextlib.suppress(ValueError):
            return name, float(ratio)
    raise argparse.ArgumentTypeError(f"expected a set's name and a number, as in hard=0.5, not {text!r}")


def _limit(text: str) -> tuple[str | None, int]:
    name, _, tokens = text.rpartition("=")
    return name or None, _positive(tokens)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 on, not {text!r}")
    return int(text)
