"""Finds the images that a record names or holds, checks them, and preprocesses them for a vision tower."""

import base64
import hashlib
import io
import re
import threading
import uuid
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from isotron.atomic import written_aside
from isotron.configs.vision import VisionArchitecture
from isotron.data.cache_folder import cache_path, locked
from isotron.data.chunking import in_batches
from isotron.data.context import DataContext
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.record import BadRecordError, MissingFieldError, Record, as_text, as_texts, require_few
from isotron.data.text.chat.conversation import PLACEHOLDER, Conversation
from isotron.errors import printable
from isotron.hashing import file_version, outlast_tick
from isotron.progress import progress_of

MAX_PIXELS = 2**26
"""The pixel limit: 8192 x 8192, which takes 256 MiB. A larger JPEG is decoded at a smaller scale."""
_SMALL_IMAGE_PIXELS = 2**22
_INLINE = re.compile(r"data:[\w/+.-]*;base64,")
_large_image_lock = threading.Lock()
_MAX_CANVAS_PIXELS = 2**25
"""The pixel limit for padding or enlarging, which would multiply the memory of a long, thin image."""
ImageNames = Callable[[], Iterable[tuple[str, str]]]
"""A function that yields the record's origin and the name of each image. It may be called repeatedly."""


def match_images(conversation: Conversation, record: Record) -> tuple[Conversation, list[Any]]:
    """Match images to placeholders. They come in order from content parts and the record's `images` or `image`."""
    name = next(filter(record.has, ("images", "image")), None)
    listed = as_texts(record.get(name), f"the field {name!r}") if name else []
    turns = list(conversation.turns)
    if any(PLACEHOLDER in (turn.content or "") for turn in turns if turn.role not in ("user", "tool")):
        raise BadRecordError(f"only the user's turns and tool results may have {PLACEHOLDER}.")
    places = sum((turn.content or "").count(PLACEHOLDER) for turn in turns)
    require_few(places, "images")
    if listed and not places:  # They then open the first question, as in TRL and ms-swift.
        first = next((index for index, turn in enumerate(turns) if turn.role == "user"), 0)
        turns[first] = replace(turns[first], content=f"{PLACEHOLDER}\n" * len(listed) + (turns[first].content or ""))
        return conversation.with_turns(turns), listed

    in_parts = [image for turn in turns for image in turn.images]
    own = [image for image in in_parts if image is not None]
    if own and len(in_parts) != places:
        raise BadRecordError(f"it has images in its content parts, and {PLACEHOLDER} in its text too.")
    if len(own) + len(listed) != places:
        problem = f"it has {len(own) + len(listed)} images, but {PLACEHOLDER} {places} times."
        raise BadRecordError(problem) if own or name else MissingFieldError(record, "image", problem)
    rest = iter(listed)
    return conversation, [next(rest) if image is None else image for image in in_parts] if own else listed


def image_name(value: Any) -> str:
    """Return an image's path, or a data URL if the record holds the image itself."""
    if isinstance(value, Mapping):
        if isinstance(value.get("data"), str):  # Anthropic's form.
            return f"data:;base64,{value['data']}"
        value = value.get("bytes") or value.get("url") or value.get("path")  # OpenAI's, or that of `datasets`.
    if isinstance(value, Image.Image):
        as_rgb(value).save(file := io.BytesIO(), "PNG")
        value = file.getvalue()
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    name = as_text(str(value) if isinstance(value, Path) else value, "an image's path")
    if name.startswith(("http://", "https://")):
        raise BadRecordError(f"the image {name[:200]} is not a file. Download it, and give its path.")
    return name


def short_name(name: str) -> str:
    """Return a path unchanged, and replace a data URL with its hash."""
    return hashlib.sha256(name.encode()).hexdigest() if _INLINE.match(name) else name


class ImageFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def open(self, name: str) -> Image.Image:
        with self._opened(name) as image:
            ImageOps.exif_transpose(image, in_place=True)  # Upright, as a viewer shows it.
            return image if image.mode == "RGB" else image.convert("RGB")

    def checked_digest(self, name: str) -> bytes:
        """Hash an image's bytes. Decode it too, because a truncated file still has a valid header."""
        with self._opened(name) as image:
            image.draft("RGB", (1, 1))
            with _large_image_lock if image.width * image.height > _SMALL_IMAGE_PIXELS else nullcontext():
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
    """Convert an image to RGB, and rotate it upright as its EXIF data says."""
    return ImageOps.exif_transpose(image).convert("RGB")


class ImagePreprocessor:
    def __init__(self, vision: VisionArchitecture, aspect_ratio: str) -> None:
        self._vision = vision
        self._pads = aspect_ratio == "pad"

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Return the normalized pixels, `[3, size, size]`."""
        if self._pads:
            image = self._padded(image)
        return self.processor(self._resized(image), return_tensors="np")["pixel_values"][0]

    def _padded(self, image: Image.Image) -> Image.Image:
        if max(image.size) ** 2 > _MAX_CANVAS_PIXELS:
            scale = self._vision.image_size / max(image.size)
            width, height = (max(round(length * scale), 1) for length in image.size)
            image = image.resize((width, height), self._vision.resample)
        grey = tuple(int(255 * mean) for mean in self._vision.image_mean)
        return ImageOps.pad(image, (max(image.size),) * 2, color=grey)

    def _resized(self, image: Image.Image) -> Image.Image:
        """Resize as the processor would, but before it makes several copies of the full-size image."""
        side = self._vision.image_size
        if not self._vision.center_crop:
            return image.resize((side, side), self._vision.resample)
        shortest = min(image.size)
        width, height = (int(side * length / shortest) for length in image.size)
        if width * height <= _MAX_CANVAS_PIXELS:
            return image.resize((width, height), self._vision.resample)
        left, top = ((length - shortest) / 2 for length in image.size)
        return image.resize((side, side), self._vision.resample, box=(left, top, left + shortest, top + shortest))

    @cached_property
    def processor(self) -> Any:
        import transformers

        vision = self._vision
        side = vision.image_size
        square = {"height": side, "width": side}
        options = {"image_mean": vision.image_mean, "image_std": vision.image_std, "resample": vision.resample}
        if vision.center_crop:
            return transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=square, **options)
        return transformers.SiglipImageProcessorPil(size=square, **options)


class _Result(NamedTuple):
    check: str
    """A random id that changes each time a process checks the files."""
    versions: str
    content: str


def check_images(images: ImageFolder, names: ImageNames, fingerprint: str, context: DataContext) -> str:
    """Hash the images' content, or raise an error if one is unreadable. `fingerprint` covers their names.

    One process decodes and hashes the images, and the others reuse its result.
    """
    key = [str(images.folder.absolute()), fingerprint]
    entry = cache_path(context.cache_folder, key).with_suffix(".pictures")
    before_waiting = _read(entry)
    with locked(entry):
        stored = _read(entry)
        if stored and stored != before_waiting:  # Another rank ran the check while this one waited.
            return stored.content
        count, versions = _versions(images.folder, names())
        if stored and stored.versions == versions:
            content = stored.content
        else:
            content = _decode_and_hash(images, names(), count, BadRecords(context.problems_shown))
        with written_aside(entry) as draft:
            draft.write_text(_line(_Result(uuid.uuid4().hex, versions, content)))
        return content


def _read(entry: Path) -> _Result | None:
    """Read a cached result, or return None if it is missing or damaged."""
    with suppress(OSError, TypeError):
        text = entry.read_text("latin-1")
        result = _Result(*text.split()[:-1])
        if text == _line(result):
            return result
    return None


def _line(result: _Result) -> str:
    text = " ".join(result)
    return f"{text} {zlib.crc32(text.encode())}\n"


def _versions(folder: Path, names: Iterable[tuple[str, str]]) -> tuple[int, str]:
    """Return the number of images, and a digest that changes if any of their files is modified."""
    digest = hashlib.sha256()
    count = 0
    newest = None
    for _, name in names:
        count += 1
        with suppress(OSError, ValueError):  # It is missing, or the record holds it.
            status = (folder / short_name(name)).stat()
            if newest is None or status.st_ctime_ns > newest.st_ctime_ns:
                newest = status
            digest.update(f"{count} {file_version(status)}\n".encode())
    if newest is not None:
        outlast_tick(newest)
    return count, digest.hexdigest()


def _decode_and_hash(images: ImageFolder, names: Iterable[tuple[str, str]], count: int, bad: BadRecords) -> str:
    digest = hashlib.sha256()
    done = 0
    with ThreadPoolExecutor() as pool, progress_of("Checking images", count) as report, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Isotron's own error is clearer.
        for batch in in_batches(names, 256, lambda entry: len(entry[1]), 2**26):
            report(done)
            for origin, future in [(origin, pool.submit(images.checked_digest, name)) for origin, name in batch]:
                try:
                    digest.update(future.result())
                except BadRecordError as problem:
                    bad.add(origin, problem)
            done += len(batch)
    bad.raise_any()
    return digest.hexdigest()
