"""The `engine` section: the keys that all kinds share, and each kind's own."""
