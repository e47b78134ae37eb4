"""The adapter for verl's `main_ppo`. verl loads it as a plug-in, and it has no names to import. See docs/verl.md."""
