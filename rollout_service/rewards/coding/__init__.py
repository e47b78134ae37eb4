"""The `code` reward: reading a reply and a row, and running the one against the other in a sandbox."""
