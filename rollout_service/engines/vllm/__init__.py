"""The `vllm` kind. `plugin/` runs inside the server, and the rest in a worker."""
