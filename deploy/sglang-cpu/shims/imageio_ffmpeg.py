"""Not imageio-ffmpeg, which holds a 70 MB program: SGLang always imports it, but calls it only to write video."""


def get_ffmpeg_exe() -> str:
    raise RuntimeError("FFmpeg is not installed in this environment.")
