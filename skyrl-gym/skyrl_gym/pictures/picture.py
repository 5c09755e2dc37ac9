"""Reads a picture from wherever it is, and gives its pixels as a person would see them."""

import base64
import contextlib
import functools
import hashlib
import importlib
import io
import reprlib
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skyrl_gym.error import ConfigError, DataError

MAX_BYTES = 64 * 2**20
MAX_PIXELS = 80 * 10**6
FETCH_SECONDS = 60.0
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # some of Pillow's others run a program
WEB = ("http://", "https://")


@dataclass(frozen=True)
class Picture:
    """A picture's file, which is known to decode. `read_picture` makes one."""

    data: bytes = field(repr=False)
    size: tuple[int, int]  # width and height, once it is upright
    media_type: str

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    @property
    def url(self) -> str:
        return _data_url(self.media_type, self.data)

    def pixels(self) -> Any:
        """A Pillow image: upright, in sRGB, and on white where it was transparent."""
        return _corrected(_opened(self.data))

    @functools.cached_property
    def corrected_url(self) -> str:
        """Those pixels without loss, for a server that might decode the file otherwise."""
        return _data_url("image/png", _saved(self.pixels()))

    @functools.cached_property
    def thumbnail_url(self) -> str:
        (small := self.pixels()).thumbnail((512, 512))
        return _data_url("image/webp", _saved(small, "WEBP"))

    def blank(self) -> Any:
        """A Pillow image of the same size."""
        return _pillow("Image").new("RGB", self.size, "white")


def read_picture(source: Any, *, fetch: bool = False) -> Picture:
    """Reads a path, a file's bytes, a data URL, a Pillow image or an array, and with `fetch` a web address."""
    name = "a picture" if not isinstance(source, str | Path) or str(source).startswith("data:") else f"'{source}'"
    try:
        return _decoded(_bytes_of(source, fetch))
    except ConfigError:
        raise
    except Exception as error:  # Pillow's decoders raise all kinds
        raise DataError(f"cannot read {name[:300]}: {getattr(error, 'strerror', None) or error}") from None


def stable_text(value: Any) -> str:
    """`str`, but for a Pillow image, whose own text holds its address in memory."""
    return hashlib.sha256(value.tobytes()).hexdigest() if is_pillow_image(value) else str(value)


def is_pillow_image(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.") and hasattr(value, "getexif")


def _bytes_of(source: Any, fetch: bool) -> bytes:
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if is_pillow_image(source):
        return _saved(_corrected(source))
    if hasattr(source, "__array_interface__"):
        return _saved(_corrected(_pillow("Image").fromarray(source)))
    if not isinstance(source, str | Path):
        raise ValueError(f"it must be a path, bytes, a data URL or a Pillow image, not {reprlib.repr(source)}")
    if (text := str(source)).startswith("data:"):
        return base64.b64decode(text.partition(",")[2])
    if text.startswith(WEB):
        if not fetch:
            raise ValueError("nothing is fetched from a URL unless trainer.vision.fetch_urls is set")
        return _fetched(text)
    if (path := Path(text.removeprefix("file://")).expanduser()).exists() and not path.is_file():
        raise ValueError("it is not a file")
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


@functools.lru_cache(maxsize=32)
def _fetched(url: str) -> bytes:
    import httpx  # every episode's worker imports this module

    body, deadline = bytearray(), time.monotonic() + FETCH_SECONDS
    with httpx.stream("GET", url, follow_redirects=True, timeout=FETCH_SECONDS) as response:
        if not response.is_success:
            raise ValueError(f"its server answers {response.status_code}")
        for part in response.iter_bytes():
            body += part
            if len(body) > MAX_BYTES:
                break
            if time.monotonic() > deadline:
                raise ValueError(f"it takes over {FETCH_SECONDS:g} s to fetch")
    return bytes(body)


@functools.lru_cache(maxsize=32)  # each episode of a group asks for the same ones
def _decoded(data: bytes) -> Picture:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
    image = _opened(data)
    return Picture(data, _corrected(image).size, image.get_format_mimetype().replace("/mpo", "/jpeg"))


def _opened(data: bytes) -> Any:
    try:
        return _pillow("Image").open(io.BytesIO(data), formats=FORMATS)
    except _pillow("Image").UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(FORMATS)}") from None


def _corrected(image: Any) -> Any:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"it has {image.width} by {image.height} pixels, and the limit is {MAX_PIXELS // 10**6} million"
        )
    image, profile = _pillow("ImageOps").exif_transpose(image), image.info.get("icc_profile")
    if image.mode.startswith("I;16"):  # converting would clip it at 255
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        white = _pillow("Image").new("RGBA", image.size, "white")
        image = _pillow("Image").alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if profile:
        colours = _pillow("ImageCms")
        with contextlib.suppress(colours.PyCMSError):  # as a browser does, it passes over a profile that does not fit
            image = colours.profileToProfile(
                image, io.BytesIO(profile), colours.createProfile("sRGB"), outputMode="RGB"
            )
    (image := image.convert("RGB")).info.clear()
    return image


def _saved(image: Any, kind: str = "PNG") -> bytes:
    image.save(file := io.BytesIO(), kind, compress_level=1)
    return file.getvalue()


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _pillow(module: str) -> Any:
    try:
        return importlib.import_module(f"PIL.{module}")
    except ImportError:
        raise ConfigError("pictures need Pillow; install the extra 'vision'") from None
