"""`rollout-service selftest`: tries an engine on this machine, as a trainer would use it."""
