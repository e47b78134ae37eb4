"""The service's side of a weight update."""
