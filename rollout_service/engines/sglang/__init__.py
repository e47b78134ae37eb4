"""SGLang: the backend for its language server, how its servers are started, and its engine for diffusion."""
