"""The reference trainer, and adapters for other trainers."""
