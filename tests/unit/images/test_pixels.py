"""Images of every mode and depth keep what they show, or are refused."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest

from rollout_service.images import files, sources
from rollout_service.images.files import upright_rgb
from rollout_service.images.vision import BadImage

LEVELS = np.tile(np.arange(0, 256, 17), (8, 1))  # from black on the left to white


def saved(image, kind, **options):
    image = image if isinstance(image, PIL.Image.Image) else PIL.Image.fromarray(image)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def seen(content):
    with files.opened(content) as image:
        return np.asarray(upright_rgb(image))


def deep_colour_png(values):
    """Pillow cannot write one."""

    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", *values.shape[::-1], 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("values", "dtype", "kind"),
    [
        (LEVELS * 257, "u2", "PNG"),
        (LEVELS * 16, "u2", "PNG"),  # 12 bits
        (LEVELS, "u2", "PNG"),
        (LEVELS + 30_000, "u2", "PNG"),
        (LEVELS * 257, "u2", "TIFF"),
        (LEVELS * 257, ">u2", "TIFF"),
        (LEVELS * 8 - 1024, "i4", "TIFF"),
        (LEVELS * 2**20, "i4", "TIFF"),
        (LEVELS / 255, "f4", "TIFF"),
        (LEVELS, "f4", "TIFF"),
        (LEVELS * 1e-9, "f4", "TIFF"),
        (LEVELS * 1e30 - 1e32, "f4", "TIFF"),
    ],
)
def test_deep_grey_keeps_its_contrast(values, dtype, kind, tmp_path):
    image = PIL.Image.fromarray(values.astype(dtype))
    assert (seen(saved(image, kind)) == LEVELS[..., None]).all()
    assert (seen(sources.read(image, tmp_path)) == LEVELS[..., None]).all()  # as a tool gives it


@pytest.mark.parametrize("levels", [LEVELS[:, 3:-3], np.full((4, 4), 51)], ids=["greys", "plain"])
def test_a_deep_copy_of_a_picture_is_the_same_picture(levels):
    assert (seen(saved((levels * 257).astype("u2"), "PNG"))[..., 0] == levels).all()
    assert (seen(saved((levels / 255).astype("f4"), "TIFF"))[..., 0] == levels).all()
    assert (seen(deep_colour_png(levels * 257))[..., 0] == levels).all()


@pytest.mark.parametrize(("outlier", "dtype", "level"), [(65535, "u2", 255), (-9999, "f4", 0), (-3.4e38, "f4", 0)])
def test_a_hot_pixel_or_a_value_for_no_data_does_not_flatten_the_picture(outlier, dtype, level):
    values = np.tile(np.arange(100, 200), (4, 1)).astype(dtype)
    values[0] = outlier
    levels = seen(saved(values, "TIFF"))[..., 0]
    assert (levels[0] == level).all()
    assert len(set(levels[1])) == 100


def test_deep_colours_of_12_bits_keep_their_contrast():
    assert (seen(deep_colour_png(LEVELS * 16))[..., 0] == LEVELS).all()


def test_a_tiff_may_have_white_as_zero_or_no_sign():
    white_is_zero = saved((LEVELS * 257).astype("u2"), "TIFF", tiffinfo={262: 0})
    assert (seen(white_is_zero)[..., 0] == 255 - LEVELS).all()
    signed = saved((LEVELS * 2**24).astype("u4").view("i4"), "TIFF")
    unsigned = signed.replace(struct.pack("<HHIH", 339, 3, 1, 2), struct.pack("<HHIH", 339, 3, 1, 1))
    assert (seen(unsigned)[..., 0] == LEVELS).all()


@pytest.mark.parametrize("mode", ["L", "P", "LA", "La", "PA", "RGBa", "RGBX", "CMYK", "YCbCr", "HSV", "LAB"])
def test_other_modes_keep_their_levels(mode):
    image = PIL.Image.fromarray(LEVELS.astype("u1"))
    for step in {"La": ["LA"], "RGBa": ["RGBA"], "PA": ["P"], "LAB": ["RGB"]}.get(mode, []):
        image = image.convert(step)
    assert abs(np.asarray(upright_rgb(image.convert(mode))) - LEVELS[..., None]).max() <= 2


@pytest.mark.parametrize(("ink", "backdrop"), [(0, 255), (200, 255), (255, 0)])
def test_a_drawing_shows_against_what_is_transparent(ink, backdrop):
    pixels = np.full((4, 4, 4), ink, "u1")
    pixels[..., 3] = np.eye(4) * 255
    assert (seen(saved(pixels, "PNG"))[..., 0] == np.where(np.eye(4), ink, backdrop)).all()


def test_a_deep_images_transparent_value_is_white():
    content = saved((LEVELS * 257).astype("u2"), "PNG", transparency=17 * 257)
    assert (seen(content)[..., 0] == np.where(LEVELS == 17, 255, LEVELS)).all()


@pytest.mark.parametrize(("dtype", "kind"), [("u1", "PNG"), ("u2", "PNG"), ("u1", "TIFF"), ("f4", "TIFF")])
def test_an_image_is_turned_upright_once(dtype, kind):
    exif = PIL.Image.Exif()
    exif[0x112] = 6
    assert (seen(saved(LEVELS.astype(dtype), kind, exif=exif))[..., 0] == np.rot90(LEVELS, -1)).all()


def two_frames(kind):
    return saved(LEVELS.astype("u1"), kind, save_all=True, append_images=[PIL.Image.new("L", (16, 8))])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (saved(np.array([[0, np.nan]], "f4"), "TIFF"), "NaN or infinite"),
        (deep_colour_png(LEVELS), "too little of their range"),
        (two_frames("GIF"), "several frames or pages"),
        (two_frames("TIFF"), "several frames or pages"),
    ],
    ids=range(4),
)
def test_what_cannot_be_shown_is_refused(content, cause):
    with pytest.raises(BadImage, match=cause):
        seen(content)


def test_an_array_is_an_image_only_if_its_layout_and_range_are_plain(tmp_path):
    import torch

    pixels = np.random.default_rng(0).integers(0, 256, (6, 9, 3), "u1")
    for given in (pixels, torch.from_numpy(pixels).permute(2, 0, 1)):
        assert (seen(sources.read({"type": "image", "image": given}, tmp_path)) == pixels).all()
    for given in (pixels / 255, pixels.tolist(), torch.zeros(3, 6, 9)):
        with pytest.raises(BadImage, match="an array of numbers"):
            sources.read({"type": "image", "image": given}, tmp_path)
