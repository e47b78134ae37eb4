"""The ways in which a reward function may expect to be called. Each is recognised by the function's parameters."""
