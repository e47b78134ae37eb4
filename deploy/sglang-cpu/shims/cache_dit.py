"""Not Cache-DiT: only the names that SGLang's diffusion server imports from it, although it is off by default."""


class _Absent:
    def __init__(self, *_: object, **__: object) -> None:
        raise RuntimeError("Cache-DiT is not installed in this environment.")


class ForwardPattern:
    Pattern_0, Pattern_1, Pattern_2, Pattern_3, Pattern_4, Pattern_5 = range(6)


BlockAdapter = BlockAdapterRegister = DBCacheConfig = DMDCalibratorConfig = TaylorSeerCalibratorConfig = _Absent
ParallelismBackend = ParallelismConfig = ParamsModifier = steps_mask = _Absent
