"""The logic that every token engine shares. `backend.py` lists what a kind of engine must add to it."""
