"""The servers: their states, their weights, and which of them gets which work."""
