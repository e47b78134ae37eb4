"""Weight updates: the trainer's side in `send/`, the service's in `receive/`, and what both use in `format/`."""
