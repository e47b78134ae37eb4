"""HTTP: the trainer's routes, health, metrics and the status page."""
