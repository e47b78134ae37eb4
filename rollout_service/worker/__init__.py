"""Generates and scores samples beside one engine."""
