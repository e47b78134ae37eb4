"""Plays episodes with users' agents: their processes, the chat routes that they call, and their conversations."""
