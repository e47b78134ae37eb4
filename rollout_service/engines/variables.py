"""Environment variables that workers and servers both read. A server can import this without the worker's side."""

API_KEY = "SGLANG_API_KEY"
ADMIN_KEY = "SGLANG_ADMIN_API_KEY"  # every kind of server is given its key under SGLang's name
CUSTOM_ARGS = "_ROLLOUT_ENGINE_ARGS"  # engine.args may have secrets, which a command line would show
