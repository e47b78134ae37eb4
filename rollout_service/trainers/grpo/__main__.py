"""Runs the reference trainer."""

from rollout_service.trainers.grpo.train import main

main()
