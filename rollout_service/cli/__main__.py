"""`python -m rollout_service.cli`, the same as the command `rollout-service`."""

import sys

from rollout_service.cli.main import main

sys.exit(main())
