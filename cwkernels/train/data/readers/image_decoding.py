"""One Pillow image as pixels: upright, composited on white, and with all of its bit depth."""

from contextlib import suppress

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin, TiffImagePlugin

from ..pixels import BYTE_WHITE_LEVEL, NO_WHITE_LEVEL, WhiteLevelError, find_max_value, validate_pixels

_UINT16_MAX = 65535
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R 601, as in Pillow's convert("L")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def convert_image_to_array(image: Image.Image) -> np.ndarray:
    """An image as [C, H, W], decoded like an image file but not yet divided by a white level.

    The dtype is uint8 for 8-bit images, uint32 for wider integers and float32 for floats, so that the
    stacked images of a data set share one white level.
    """
    if not _has_high_bit_depth(image):
        return decode_image(image, BYTE_WHITE_LEVEL)
    if image.mode == "F":
        return decode_image(image, 1)
    values, alpha = _decode_high_bit_depth(image)
    if alpha is not None or _is_white_zero(image):  # both need the value of white
        white_level = max(_UINT16_MAX, int(values.max()))
        values = (_scale_values(image, values, alpha, white_level) * white_level).round()
    # Mode I holds 32 bits, which transposing copies without interpreting them.
    planes = [Image.fromarray(plane.astype(np.uint32).view(np.int32)) for plane in values]
    return np.stack([np.asarray(_apply_orientation(plane, image)).view(np.uint32) for plane in planes])


def decode_image(image: Image.Image, white_level: int, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """An image as [C, H, W], cropped and resized to `shape` if given: uint8, or float32 in [0, 1].

    Raises WhiteLevelError if a value exceeds `white_level`. 8-bit images use at most 255.
    """
    channel_count = shape[0] if shape else get_channel_count(image)
    if white_level == NO_WHITE_LEVEL and _is_high_bit_depth_gray(image):
        converted = _convert_as_format_1(image)
    elif white_level != NO_WHITE_LEVEL and _has_high_bit_depth(image):
        values, alpha = _decode_high_bit_depth(image)
        pixels = _scale_values(image, values, alpha, white_level)
        if image.mode == "F" or white_level not in (1, BYTE_WHITE_LEVEL):
            return _transform_float_pixels(pixels, image, shape)
        # Values that fit 8 bits take the 8-bit path, so the result does not depend on the file's dtype.
        pixels = (pixels * BYTE_WHITE_LEVEL).round().astype(np.uint8)
        converted = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    else:
        converted = _scale_bytes(image, white_level)
    converted = _apply_orientation(converted, image)
    mode = "L" if channel_count == 1 else "RGB"
    converted = _crop_and_resize(converted if converted.mode == mode else converted.convert(mode), shape)
    pixels = np.frombuffer(converted.tobytes(), np.uint8)
    return pixels.reshape(converted.height, converted.width, -1).transpose(2, 0, 1)


def get_channel_count(image: Image.Image) -> int:
    return 1 if Image.getmodebase(image.mode) == "L" else 3


def _scale_bytes(image: Image.Image, white_level: int) -> Image.Image:
    """An 8-bit image composited on white, with `white_level` mapped to 255."""
    image.load()
    if image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if not 0 < white_level < BYTE_WHITE_LEVEL:
        return image
    image = image.convert("RGB")
    if (max_value := int(np.asarray(image).max())) > white_level:
        raise WhiteLevelError(max_value, white_level)
    return image.point(lambda value: min(255, round(value * 255 / white_level)))


def _is_high_bit_depth_gray(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _has_high_bit_depth(image: Image.Image) -> bool:
    if _is_high_bit_depth_gray(image):
        return True
    # Pillow reports 16-bit color as RGB or RGBA. Only the tile of a file that is not yet loaded shows it.
    if image.mode not in ("RGB", "RGBA") or not isinstance(image, ImageFile.ImageFile):
        return False
    if not (image.filename and image.tile):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return bool(image.tag_v2[ExifTags.Base.BitsPerSample][0] == 16)
    if isinstance(image, PngImagePlugin.PngImageFile):
        return not image.is_animated and ";16B" in str(image.tile[0].args)
    return _get_ppm_max_value(image) > BYTE_WHITE_LEVEL


def _get_ppm_max_value(image: ImageFile.ImageFile) -> int:
    """The maximum that a binary PPM file declares, if Pillow has to rescale it; otherwise 0."""
    codec_name, _, _, arguments = image.tile[0]
    return arguments[-1] if codec_name == "ppm" and isinstance(arguments, tuple) else 0


def _get_tiff_tag(image: Image.Image, tag: int) -> object:
    return image.tag_v2.get(tag) if isinstance(image, TiffImagePlugin.TiffImageFile) else None


def _is_white_zero(image: Image.Image) -> bool:
    """Whether a TIFF stores white as 0. Pillow inverts such files only up to 8 bits."""
    return _get_tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == 0


def _decode_high_bit_depth(image: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    """The stored values [C, H, W], and the opacity [H, W] in [0, 1] unless the image is opaque."""
    if _is_high_bit_depth_gray(image):
        values = np.array(image)[None]
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        is_signed = image.format != "TIFF" or _get_tiff_tag(image, ExifTags.Base.SampleFormat) == (2,)
        if image.mode == "I" and not is_signed:
            values = values.view(np.uint32)  # Pillow's mode I is always signed
        alpha = values[0] != image.info["transparency"] if "transparency" in image.info else None
    else:
        values, alpha = _decode_16_bit_color(image)
    if image.mode == "F":
        values = validate_pixels(torch.from_numpy(values)).numpy()
    elif values.dtype.kind == "i":
        find_max_value(torch.from_numpy(values))  # raises on negative values
    return values, None if alpha is None or alpha.min() == 1 else alpha


def _decode_16_bit_color(image: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    """Pillow reduces these files to 8 bits, so libpng or libtiff decodes them. A PPM needs no decoder."""
    import imagecodecs

    assert isinstance(image, ImageFile.ImageFile)
    content = np.memmap(image.filename, mode="r")
    if image.format == "PNG":
        values = imagecodecs.png_decode(content)
    elif image.format == "TIFF":
        values = imagecodecs.tiff_decode(content, index=image.tell())
    else:
        values = np.ndarray((image.height, image.width, 3), ">u2", content, image.tile[0].offset)
        values = (values * (_UINT16_MAX / _get_ppm_max_value(image))).round().astype(np.uint32)
    if _get_tiff_tag(image, ExifTags.Base.PlanarConfiguration) != 2:
        values = values.transpose(2, 0, 1)
    if len(values) == 2:  # gray with alpha, which Pillow reports as RGBA
        values = values[[0, 0, 0, 1]]
    if not image.has_transparency_data:
        return values[:3], None
    colors, alpha = values[:3], values[3] / _UINT16_MAX
    if _get_tiff_tag(image, ExifTags.Base.ExtraSamples) == (1,):  # premultiplied alpha
        colors = np.minimum(colors / np.where(alpha > 0, alpha, 1), _UINT16_MAX).round().astype(np.uint16)
    return colors, alpha


def _scale_values(
    image: Image.Image, values: np.ndarray, alpha: np.ndarray | None, white_level: int
) -> np.ndarray:
    """Values in [0, 1], composited on white."""
    if alpha is not None:
        values = values * (alpha > 0)  # invisible values do not count towards the white level
    if image.mode != "F":
        if (max_value := int(values.max())) > white_level:
            raise WhiteLevelError(max_value, white_level)
        values = values.astype(np.float32) / np.float32(white_level)
    if _is_white_zero(image):
        values = 1 - values
    return values if alpha is None else np.where(alpha == 1, values, 1 - alpha * (1 - values))


def _transform_float_pixels(
    pixels: np.ndarray, image: Image.Image, shape: tuple[int, ...] | None
) -> np.ndarray:
    """Orient and resize each channel separately, since Pillow's float mode has one channel."""
    if shape and shape[0] < len(pixels):
        pixels = np.tensordot(_LUMA_WEIGHTS, pixels, 1)[None]
    planes = [
        _apply_orientation(Image.fromarray(plane.astype(np.float32, copy=False)), image) for plane in pixels
    ]
    return np.stack([np.asarray(_crop_and_resize(plane, shape)) for plane in planes]).clip(0, 1)


def _convert_as_format_1(image: Image.Image) -> Image.Image:
    """The 8-bit pixels that format-1 runs were trained on, and that their fingerprint covers."""
    pixels = np.asarray(image) / (1 if image.mode == "F" else _UINT16_MAX)
    if not (pixels.min() >= 0 and pixels.max() <= 1):
        raise ValueError("its values are neither 16-bit nor in [0, 1]")
    return Image.fromarray((pixels * 255).round().astype(np.uint8))


def _apply_orientation(decoded: Image.Image, source: Image.Image) -> Image.Image:
    """`decoded`, transposed by the orientation tag of `source`.

    ImageOps.exif_transpose also writes the other tags back, which raises if one has an unusual type.
    """
    # A loaded image has all its metadata in `info`. Skipping getexif saves 5% on a small PNG.
    if not (source.info or getattr(source, "tile", None)):
        return decoded
    method = None
    with suppress(Exception):  # viewers show an image with unreadable EXIF data as it is stored
        method = _TRANSPOSE_BY_ORIENTATION.get(source.getexif().get(ExifTags.Base.Orientation, 1))
    return decoded if method is None else decoded.transpose(method)


def _crop_and_resize(image: Image.Image, shape: tuple[int, ...] | None) -> Image.Image:
    return ImageOps.fit(image, (shape[2], shape[1])) if shape else image
