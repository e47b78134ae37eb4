"""Trainers built on the public client."""
