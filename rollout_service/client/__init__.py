"""The trainer's side of the HTTP link."""
