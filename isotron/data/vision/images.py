"""Opens the pictures that records name, or hold."""

import base64
import hashlib
import io
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from isotron.data.records.record import BadRecordError, as_text
from isotron.errors import printable

MAX_PIXELS = 2**26
"""8192 x 8192, which takes 256 MiB. A larger JPEG is decoded at a smaller scale."""
_SMALL = 2**22
_INLINE = re.compile(r"data:[\w/+.-]*;base64,")
_one_large_picture = threading.Lock()


def picture_name(value: Any) -> str:
    """A path, or a data URL for a picture that the record holds itself."""
    if isinstance(value, Mapping):
        if isinstance(value.get("data"), str):  # Anthropic's form.
            return f"data:;base64,{value['data']}"
        value = value.get("bytes") or value.get("url") or value.get("path")  # OpenAI's, or that of `datasets`.
    if isinstance(value, Image.Image):
        as_rgb(value).save(file := io.BytesIO(), "PNG")
        value = file.getvalue()
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    name = as_text(str(value) if isinstance(value, Path) else value, "a picture's path")
    if name.startswith(("http://", "https://")):
        raise BadRecordError(f"the image {name[:200]} is not a file. Download it, and give its path.")
    return name


def short_name(name: str) -> str:
    """Equal for equal pictures."""
    return hashlib.sha256(name.encode()).hexdigest() if _INLINE.match(name) else name


class ImageFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def open(self, name: str) -> Image.Image:
        with self._opened(name) as image:
            ImageOps.exif_transpose(image, in_place=True)  # Upright, as a viewer shows it.
            return image if image.mode == "RGB" else image.convert("RGB")

    def checked_digest(self, name: str) -> bytes:
        """Of its bytes. A file that was cut short still has a sound header, so it has to be decoded too."""
        with self._opened(name) as image:
            image.draft("RGB", (1, 1))
            with _one_large_picture if image.width * image.height > _SMALL else nullcontext():
                image.load()
                image.close()
            with self._file(name) as file:
                return hashlib.file_digest(file, "sha256").digest()

    def _file(self, name: str) -> io.BytesIO | io.BufferedReader:
        inline = _INLINE.match(name)
        return io.BytesIO(base64.b64decode(name[inline.end() :])) if inline else (self.folder / name).open("rb")

    @contextmanager
    def _opened(self, name: str) -> Iterator[Image.Image]:
        what = "an image that it holds" if _INLINE.match(name) else f"the image {printable(self.folder / name)}"
        too_large = f"{what} has more than {MAX_PIXELS:,} pixels, which is the limit."
        try:
            with self._file(name) as file:
                image = Image.open(file)
                if image.width * image.height > MAX_PIXELS:
                    image.draft("RGB", (image.width // 2, image.height // 2))
                if image.width * image.height > MAX_PIXELS:
                    raise BadRecordError(too_large)
                yield image
        except FileNotFoundError as error:
            raise BadRecordError(f"{what} does not exist. Check model.data.image_folder.") from error
        except Image.DecompressionBombError as error:
            raise BadRecordError(too_large) from error
        except (OSError, ValueError, SyntaxError) as error:
            raise BadRecordError(f"{what} cannot be read: {error}") from error


def as_rgb(image: Image.Image) -> Image.Image:
    """Upright, as a viewer shows it."""
    return ImageOps.exif_transpose(image).convert("RGB")
