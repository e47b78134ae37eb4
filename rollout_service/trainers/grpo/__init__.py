"""The reference trainer: an example to copy. Start at `train.py`."""
