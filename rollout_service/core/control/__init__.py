"""The trainer's calls, evaluations, live changes and the run's timeouts."""
