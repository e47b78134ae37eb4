"""Prompt files and generated tasks, turned into token ids."""
