"""The `transformers` engine: a model behind the part of SGLang's HTTP API that workers use."""
