"""HTTP: the trainer's routes, health and metrics."""
