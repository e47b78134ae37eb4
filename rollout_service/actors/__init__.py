"""Thin Ray shells around the core and the outside concerns."""
