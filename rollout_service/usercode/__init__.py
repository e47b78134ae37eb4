"""Loads users' functions, and runs them and other programs in child processes that can be killed."""
