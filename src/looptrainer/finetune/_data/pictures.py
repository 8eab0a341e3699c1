"""Load a row's pictures from a path, bytes or a data URL. Nothing is downloaded."""

from __future__ import annotations

import base64
import binascii
import io
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from looptrainer.finetune._data.records import RowError

# Formats that Pillow hands to other programs, such as EPS, are left out.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_MOST_PIXELS = 50_000_000


def stored(value: Any, folder: Path) -> dict[str, Any]:
    """Check that a picture can be decoded. Return its `bytes` or `path`, its `size` and its checksum, `sum`."""
    picture = _located(value, folder)
    name = picture["path"] or "a picture"
    try:
        image = decoded(picture)
    except FileNotFoundError:
        raise RowError(f"there is no picture {name}. A path is relative to the data file's folder.") from None
    except Image.DecompressionBombError:
        raise RowError(f"{name} has more than the limit of {_MOST_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise RowError(f"{name} can't be read as {', '.join(_FORMATS)} ({error}). Replace it.") from None
    return {**picture, "size": list(image.size), "sum": zlib.crc32(image.tobytes())}


def _located(value: Any, folder: Path) -> dict[str, Any]:
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, Image.Image):
        _upright(value).save(buffer := io.BytesIO(), "PNG")
        value = buffer.getvalue()
    if isinstance(value, str) and value.startswith("data:"):
        try:
            value = base64.b64decode(value.partition(",")[2])
        except (binascii.Error, ValueError):
            raise RowError("a picture's data URL is not base64. Encode it again.") from None
    if isinstance(value, bytes):
        return {"bytes": value, "path": None}
    if not isinstance(value, str) or "://" in value:
        raise RowError(f"a picture must be a file's path, not {value!r:.80}. Links are not fetched: download it first.")
    path = folder / value.strip()
    return {"bytes": None, "path": str(path if path.exists() else folder / value.strip().replace("\\", "/"))}


def decoded(picture: Mapping[str, Any]) -> Image.Image:
    with Image.open(picture["path"] or io.BytesIO(picture["bytes"]), formats=_FORMATS) as image:
        if image.width * image.height > _MOST_PIXELS:  # Only its header has been read so far.
            raise Image.DecompressionBombError
        return _upright(image)


def _upright(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it: in RGB, rotated as its EXIF data says, and on a white background."""
    turned = ImageOps.exif_transpose(image)
    if turned.mode == "RGB" and "transparency" not in turned.info:
        return turned
    turned = turned.convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", turned.size, "white"), turned).convert("RGB")
