"""The script `rollout-service`. The client's distribution has it too, so that it can say what to install."""

import sys

from rollout_service.installation import why_unavailable


def main() -> int:
    """Runs the command in `sys.argv`, and returns its exit code."""
    if lack := why_unavailable("The command rollout-service"):
        print(lack, file=sys.stderr)
        return 2
    from rollout_service.cli.main import main

    return main()
