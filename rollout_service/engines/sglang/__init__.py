"""SGLang's servers: the one for language models, and the one for diffusion."""
