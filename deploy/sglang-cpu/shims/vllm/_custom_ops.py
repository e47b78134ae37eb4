def rotary_embedding(*_: object, **__: object) -> None:
    raise RuntimeError("On a CPU, SGLang is expected to use its own rotary embedding.")
