"""What the service adds to a vLLM server, through vLLM's options for extensions.

The server may have an interpreter of its own, so this package imports nothing from `rollout_service`. Its parent
folder goes on the server's PYTHONPATH.
"""
