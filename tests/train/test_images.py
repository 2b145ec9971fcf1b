"""Image files and image arrays: bit depths, the white level, pages, orientation and damaged files."""

import io
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from cwkernels.train import Reading, evaluate, load, read_data, resume
from cwkernels.train.data import Normalizer, read_samples, samples
from cwkernels.train.data.readers.image_decoding import convert_image_to_array

from .image_files import write_format_1_images, write_png_16

STORED = Path(__file__).parent / "stored"
ORIENTATION = 0x112


def create_values(max_value, shape=(6, 10), seed=0):
    values = np.random.default_rng(seed).integers(max_value, size=shape, endpoint=True, dtype=np.uint32)
    values.flat[:2] = 0, max_value
    return values


def read_pixels(source=".", **options):
    return Normalizer.convert_to_float(read_samples(source, Reading(**options)).values).numpy()


def assert_pixels_equal(actual, expected):
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), rtol=0, atol=2e-7)


def write_tiff(dtype, **options):
    return lambda name, values: tifffile.imwrite(f"{name}.tif", values.astype(dtype), **options)


GRAY_WRITERS = {
    "png": lambda name, values: write_png_16(f"{name}.png", values),
    "pgm": lambda name, values: Image.fromarray(values.astype(np.uint16)).save(f"{name}.pgm"),
    "tiff": write_tiff("u2"),
    "big-endian tiff": write_tiff("u2", byteorder=">"),
    "compressed big-endian tiff": write_tiff("u2", byteorder=">", compression="zlib"),
    "int32 tiff": write_tiff("i4"),
    "uint32 tiff": write_tiff("u4"),
}
COLOR_WRITERS = {
    "png": GRAY_WRITERS["png"],
    "interlaced png": lambda name, values: write_png_16(f"{name}.png", values, interlace=True),
    "tiff": write_tiff("u2", photometric="rgb"),
    "compressed big-endian tiff": write_tiff("u2", photometric="rgb", byteorder=">", compression="lzw"),
    "ppm": lambda name, values: Path(f"{name}.ppm").write_bytes(
        b"P6 10 6 65535\n" + values.astype(">u2").tobytes()
    ),
    "planar tiff": lambda name, values: tifffile.imwrite(
        f"{name}.tif", np.uint16(values.transpose(2, 0, 1)), photometric="rgb", planarconfig="separate"
    ),
}


@pytest.mark.parametrize("white_level", [1, 255, 4095, 65535])
@pytest.mark.parametrize(
    ("writer", "shape"),
    [pytest.param(writer, (6, 10), id=f"gray {name}") for name, writer in GRAY_WRITERS.items()]
    + [pytest.param(writer, (6, 10, 3), id=f"color {name}") for name, writer in COLOR_WRITERS.items()],
)
def test_files_keep_every_level_on_one_scale(writer, shape, white_level):
    values = np.stack([create_values(white_level // divisor, shape) for divisor in (300, 1, 5)])
    for index, image in enumerate(values):
        writer(index, image)
    expected = values.reshape(3, 6, 10, -1).transpose(0, 3, 1, 2) / white_level
    assert_pixels_equal(read_pixels(), expected)
    assert read_samples(".").white_level == white_level


def test_unsigned_32_bit_values_above_the_sign_bit():
    values = create_values(2**32 - 1)
    tifffile.imwrite("a.tif", values)
    assert_pixels_equal(read_pixels(), values / (2**32 - 1))


def test_float_files_keep_their_precision():
    values = create_values(4095) / 4095
    tifffile.imwrite("a.tif", np.float32(values))
    assert_pixels_equal(read_pixels(), values)
    assert read_samples(".").white_level == 255


@pytest.mark.parametrize("values", [np.int16([[-5, 9]]), np.float32([[0, 9]]), np.float32([[0, np.nan]])])
def test_files_with_values_out_of_range_are_named(values):
    tifffile.imwrite("a.tif", values)
    with pytest.raises(ValueError, match=r"a\.tif.*rescale"):
        read_samples(".")


def test_8_bit_files_beside_12_bit_files_keep_their_own_range():
    Image.fromarray(np.uint8(create_values(255))).save("a.png")
    write_png_16("b.png", create_values(4095))
    assert_pixels_equal(read_pixels()[:, 0], [create_values(255) / 255, create_values(4095) / 4095])


@pytest.mark.parametrize("shape", [(40, 60), (40, 60, 3)])
def test_resizing_does_not_depend_on_the_bit_depth(shape):
    mask, smooth = create_values(1, shape), create_values(100, shape) + 80
    for name in ("bytes", "words"):
        Path(name).mkdir()
    for bytes_values, word_values, tolerance in [(mask * 255, mask, 0), (smooth, smooth * 257, 1.5 / 255)]:
        Image.fromarray(np.uint8(bytes_values)).save("bytes/a.png")
        write_png_16("words/a.png", word_values)
        np.testing.assert_allclose(
            read_pixels("words", image_size=16), read_pixels("bytes", image_size=16), rtol=0, atol=tolerance
        )
        for normalizer in (
            Normalizer((1, 9, 12), white_level=65535),
            Normalizer((3, 9, 12), white_level=65535),
        ):
            write_png_16("words/a.png", smooth * 257)
            Image.fromarray(np.uint8(smooth)).save("bytes/a.png")
            actual, expected = (
                Normalizer.convert_to_float(read_samples(n, normalizer=normalizer).values)
                for n in ("words", "bytes")
            )
            torch.testing.assert_close(actual, expected, rtol=0, atol=2 / 255)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", ">u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_a_mask_is_the_same_in_every_dtype(dtype):
    mask = create_values(1, (5, 1, 6, 10))
    result = read_samples(mask.astype(dtype))
    assert result.white_level == 1 and result.values.dtype == torch.float32
    np.testing.assert_array_equal(result.values, mask)


@pytest.mark.parametrize("mode", ["L", "RGB", "P", "LA", "1"])
def test_a_mask_file_is_the_same_in_every_mode(mode):
    mask = np.uint8(create_values(1))
    Image.fromarray(mask > 0 if mode == "1" else mask).convert(mode).save("a.png")
    assert_pixels_equal(read_pixels(), mask)


def test_black_strokes_on_a_transparent_background_are_not_a_mask():
    alpha = np.uint8(create_values(255))
    Image.fromarray(np.dstack([alpha * 0, alpha])).save("a.png")
    assert_pixels_equal(read_pixels(), 1 - alpha / 255)
    assert read_samples(".").white_level == 255


def test_training_and_test_arrays_share_one_white_level():
    train, test = create_values(4095, (5, 8, 8)), create_values(200, (4, 8, 8))
    np.savez("a.npz", x_train=np.uint16(train), x_test=np.int64(test))
    assert_pixels_equal(read_pixels("a.npz")[:, 0], np.concatenate([train, test]) / 4095)


@pytest.mark.parametrize(("white_level", "dark_max_value"), [(255, 1), (4095, 1), (4095, 200), (1, 1)])
def test_a_run_applies_its_white_level_to_other_data(train, cli, white_level, dark_max_value):
    model = load(train("ae", create_values(white_level, (20, 8, 8)), epochs=1).folder)
    dark = create_values(dark_max_value, (4, 8, 8))
    expected = model.encode(dark / white_level)
    Path("dark").mkdir()
    for index, image in enumerate(dark):
        write_png_16(f"dark/{index}.png", image)
    np.save("dark.npy", dark)
    torch.testing.assert_close(model.encode(dark), expected)
    for source in ("dark", "dark.npy"):
        cli("encode", model.folder, source, "--out", "z.npy", "--force")
        np.testing.assert_allclose(np.load("z.npy"), expected, atol=1e-6)
    actual, expected = (
        evaluate(model, x, samples=20)["reconstruction"] for x in ("dark", dark / white_level)
    )
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("source", ["bright", "bright.npy"])
@pytest.mark.parametrize(("white_level", "bright_level"), [(1, 255), (4095, 65535)])
def test_values_above_the_white_level_name_an_option_that_works(
    train, cli, source, white_level, bright_level
):
    model = train("ae", create_values(white_level, (20, 8, 8)), epochs=1)
    bright = np.stack([create_values(value, (8, 8)) for value in (white_level + 1, bright_level - 1)])
    Path("bright").mkdir()
    write_png_16("bright/a.png", bright[0])
    write_png_16("bright/b.png", bright[1])
    np.save("bright.npy", bright)
    assert f"--white-level {bright_level})" in cli("encode", model.folder, source, fails=True)
    cli("encode", model.folder, source, "--white-level", bright_level, "--out", "z.npy")
    np.testing.assert_allclose(np.load("z.npy"), model.encode(bright / bright_level), atol=1e-6)


def test_an_explicit_white_level_is_stored_and_resumed(train):
    labels = np.uint8(create_values(5, (20, 8, 8)))
    np.save("labels.npy", labels)
    assert read_data("labels.npy", Reading(white_level=5))[0].max() == 1
    run_directory = train("ae", "labels.npy", epochs=1, reading=Reading(white_level=5)).folder
    model = resume(run_directory, epochs=2, progress=False, pictures=False)
    torch.testing.assert_close(model.encode(labels), model.encode(labels / 5))


@pytest.mark.parametrize(
    ("dtype", "white_level"), [("u1", 255), ("u2", 65535), (">u2", 65535), ("u2", 4095), ("f4", 1)]
)
def test_white_is_zero(dtype, white_level):
    values = create_values(white_level)
    tifffile.imwrite("a.tif", values.astype(dtype), photometric="miniswhite")
    assert_pixels_equal(read_pixels(), 1 - values / white_level)


@pytest.mark.parametrize("white_level", [4095, 65535])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_16_bit_transparency_is_white(white_level, channel_count):
    values = create_values(white_level, (6, 10, channel_count), seed=1)
    values[3:] = 0
    alpha = create_values(65535, (6, 10, 1), seed=2)
    alpha[0] = 65535
    transparent = 0 if channel_count == 1 else (0, 0, 0)
    write_png_16("0.png", values * 0, transparent=transparent)
    write_png_16("1.png", values, transparent=transparent)
    write_png_16("2.png", np.dstack([values, alpha]))
    empty, keyed, blended = read_pixels().transpose(0, 2, 3, 1)
    assert_pixels_equal(empty, 1)
    assert_pixels_equal(keyed, np.where(values.any(2, keepdims=True), values / white_level, 1))
    assert_pixels_equal(blended, 1 - alpha / 65535 * (1 - values / white_level))


@pytest.mark.parametrize(("dtype", "channel_count"), [("u1", 1), ("u1", 3), ("u2", 3)])
def test_premultiplied_alpha(dtype, channel_count):
    max_value = np.iinfo(dtype).max
    values = np.full((4, 4, channel_count + 1), 0.4 * max_value, dtype)
    values[..., -1] = 0.6 * max_value
    photometric = "rgb" if channel_count == 3 else "minisblack"
    tifffile.imwrite("a.tif", values, photometric=photometric, extrasamples=["assocalpha"])
    np.testing.assert_allclose(read_pixels(), 0.8, atol=1 / 255)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp", "avif"])
@pytest.mark.parametrize("image_size", [None, 4])
def test_every_page_is_a_sample(suffix, image_size, caplog):
    first, *rest = (Image.new("L", (8, 8), 20 * index) for index in range(10))
    first.save(f"a.{suffix}", save_all=True, append_images=rest, lossless=True, quality=100)
    Image.new("L", (8, 8), 200).save("b.png")
    pixels = read_samples(".", Reading(image_size=image_size)).values
    assert pixels.flatten(1).float().mean(1).tolist() == list(range(0, 220, 20))
    assert "11 samples" in caplog.text


@pytest.mark.parametrize("shape", [(5, 6, 10), (5, 6, 10, 3)])
def test_pages_of_a_12_bit_stack(shape):
    values = create_values(4095, shape)
    tifffile.imwrite("a.tif", np.uint16(values), photometric="rgb" if len(shape) == 4 else "minisblack")
    assert_pixels_equal(read_pixels().transpose(0, 2, 3, 1), values.reshape(5, 6, 10, -1) / 4095)


def test_previews_are_not_samples():
    with tifffile.TiffWriter("a.tif") as file:
        file.write(np.full((4, 4), 9, np.uint8), subfiletype=1)
        file.write(np.full((8, 8), 100, np.uint8))
    preview = Image.new("L", (4, 4))
    Image.new("L", (8, 8), 100).save("b.jpg", "MPO", save_all=True, append_images=[preview])
    assert torch.equal(read_samples(".").values, torch.full((2, 1, 8, 8), 100, dtype=torch.uint8))


def test_the_size_limit_counts_pages_and_bit_depth(monkeypatch):
    monkeypatch.setattr(samples, "MAX_BYTES", 1000)
    values = create_values(255, (5, 8, 8))
    tifffile.imwrite("a.tif", np.uint8(values), photometric="minisblack")
    assert len(read_samples(".").values) == 5
    for large in (np.uint16(values * 16), np.uint8(values).repeat(4, 0)):
        tifffile.imwrite("a.tif", large, photometric="minisblack")
        with pytest.raises(ValueError, match="limit"):
            read_samples(".")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(orientation):
    values, exif = create_values(255, (6, 10, 3)), Image.Exif()
    exif[ORIENTATION] = orientation
    gray = values[..., 0]
    Image.fromarray(np.uint8(values)).save("0.png", exif=exif)
    tags = [(ORIENTATION, "H", 1, orientation, False)]
    tifffile.imwrite("1.tif", np.uint16(values * 257), photometric="rgb", extratags=tags)
    Image.fromarray(np.uint16(gray * 257)).save("2.png", exif=exif)
    tifffile.imwrite("3.tif", np.uint16([gray * 257] * 2), photometric="minisblack", extratags=tags)
    tifffile.imwrite("4.tif", np.uint8([gray] * 2), photometric="minisblack", extratags=tags)
    with Image.open("0.png") as image:
        expected = np.asarray(ImageOps.exif_transpose(image)).transpose(2, 0, 1) / 255
    pixels = read_pixels()
    assert_pixels_equal(pixels[:2], expected)
    assert_pixels_equal(pixels[2:], expected[0])


def test_an_exif_tag_of_unusual_type_keeps_the_orientation():
    image = Image.new("L", (24, 16))
    image.paste(255, (0, 0, 8, 16))
    # XResolution (282) as ASCII instead of a rational.
    entries = struct.pack("<HHIHH", ORIENTATION, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    image.save("a.jpg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4))
    ((pixels,),) = read_samples(".").values
    assert pixels.shape == (24, 16) and pixels[:8].min() > 240 and pixels[8:].max() < 15


@pytest.mark.parametrize("suffix", ["png", "webp"])
@pytest.mark.parametrize("exif", [b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0"])
def test_unreadable_exif_is_ignored(suffix, exif):
    values = np.uint8(create_values(255))
    Image.fromarray(values).save(f"a.{suffix}", exif=exif, lossless=True)
    assert_pixels_equal(read_pixels(), values / 255)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "gif", "tif", "webp", "ppm", "avif"])
def test_a_damaged_file_is_read_or_named(suffix):
    path, generator = Path(f"damaged.{suffix}"), np.random.default_rng(0)
    Image.fromarray(np.uint8(create_values(255, (16, 16, 3)))).save(path)
    content, error_count = np.fromfile(path, np.uint8), 0
    for _ in range(40):
        damaged = content.copy()
        damaged[generator.integers(min(len(content), 400), size=3)] = generator.integers(256, size=3)
        damaged[: generator.choice([len(content), len(content) // 2])].tofile(path)
        try:
            read_samples(".")
        except ValueError as error:
            assert path.name in str(error) and "\n" not in str(error)
            error_count += 1
    assert error_count > 10


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "I", "F"])
def test_a_pillow_image_converts_like_its_file(mode):
    values = create_values(4095)
    image = {
        "I;16": Image.fromarray(np.uint16(values)),
        "I": Image.fromarray(np.int32(values)),
        "F": Image.fromarray(np.float32(values / 4095)),
    }.get(mode) or Image.fromarray(np.uint8(create_values(255, (6, 10, 4)))).convert(mode)
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    path = Path("a.tif" if mode in ("CMYK", "I", "F") else "a.png")
    image.save(path, exif=exif)
    with Image.open(io.BytesIO(path.read_bytes())) as opened:
        converted = convert_image_to_array(opened)
    assert converted.shape[1:] == (10, 6)
    assert_pixels_equal(read_pixels(converted[None]), read_pixels())


def test_a_format_1_run_decodes_its_files_as_released():
    """The first release wrote this run and its latents. Never regenerate them."""
    write_format_1_images("images")
    shutil.copytree(STORED / "ae-images", "run")
    expected, model = np.load(STORED / "ae-images.npz"), load("run")
    actual = model.encode(read_samples("images", normalizer=model.normalizer).values)
    np.testing.assert_allclose(actual, expected["file_latents"], atol=1e-5)
    mask = np.indices((2, 3, 8, 8)).sum(0) % 2
    for dtype in ("uint8", "int64"):
        np.testing.assert_allclose(model.encode(mask.astype(dtype)), expected[dtype], atol=1e-5)
    for epochs in (2, 3):  # the second resume reads a checkpoint that this release wrote
        assert resume("run", "images", epochs=epochs, progress=False, pictures=False).epoch == epochs


@pytest.mark.parametrize(("max_value", "dtype"), [(4095, np.uint16), (200, np.uint16), (1, np.float32)])
def test_a_dataset_of_mixed_bit_depths_gives_the_pixels_of_its_directory(max_value, dtype):
    images = [
        Image.fromarray(create_values(255).astype(np.uint8)),
        Image.fromarray(create_values(max_value).astype(dtype)),
    ]
    for index, image in enumerate(images):
        image.save(f"{index}.tif")
    dataset = torch.utils.data.Subset(images, range(2))
    assert_pixels_equal(read_pixels(dataset), read_pixels())
    assert read_pixels(dataset)[0].max() == 1
    assert read_samples(dataset).white_level == read_samples(".").white_level
    assert_pixels_equal(read_pixels(dataset, white_level=65535), read_pixels(white_level=65535))
