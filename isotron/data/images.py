"""Opens pictures, and turns them into what a vision tower takes."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from isotron.configs.vision import VisionArchitecture
from isotron.data.context import DataContext
from isotron.data.encoding import in_batches
from isotron.data.records import BadRecordError, BadRecords
from isotron.data.store import cache_entry
from isotron.progress import progress_of


class ImageFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def open(self, name: str) -> Image.Image:
        path = self.folder / name
        try:
            with Image.open(path) as image:
                return as_rgb(image)
        except FileNotFoundError as error:
            raise BadRecordError(f"the image {path} does not exist. Check model.data.image_folder.") from error
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise BadRecordError(f"the image {path} cannot be read: {error}") from error

    def require_readable(self, names_by_origin: Sequence[tuple[str, str]], context: DataContext) -> None:
        """Once for the same files, which their sizes and times tell."""
        digest = hashlib.sha256(str(self.folder.absolute()).encode())
        for _, name in names_by_origin:
            digest.update(name.encode())
            with suppress(OSError, ValueError):
                status = (self.folder / name).stat()
                digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
        with cache_entry(context.cache_folder, digest.hexdigest(), ".readable") as entry:
            if not entry.exists():
                self._decode_all(names_by_origin, BadRecords(context.problems_shown))
                entry.touch()

    def _decode_all(self, names_by_origin: Sequence[tuple[str, str]], bad: BadRecords) -> None:
        """A file that was cut short still has a sound header."""

        def problem(name: str) -> BadRecordError | None:
            try:
                self.open(name)
            except BadRecordError as error:
                return error
            return None

        with ThreadPoolExecutor() as pool, progress_of("Checking pictures", len(names_by_origin)) as report:
            for number, batch in enumerate(in_batches(names_by_origin, 256)):
                report(256 * number)
                for (origin, _), found in zip(batch, pool.map(problem, (name for _, name in batch)), strict=True):
                    if found:
                        bad.add(origin, found)
        bad.raise_any()


def as_rgb(image: Image.Image) -> Image.Image:
    """Upright, as a viewer shows it."""
    return ImageOps.exif_transpose(image).convert("RGB")


class Pixels:
    def __init__(self, vision: VisionArchitecture, aspect_ratio: str) -> None:
        self._vision, self._pads = vision, aspect_ratio == "pad"

    def __call__(self, image: Image.Image) -> np.ndarray:
        """`[3, size, size]`, normalised."""
        if self._pads:
            grey = tuple(int(255 * mean) for mean in self._vision.image_mean)
            image = ImageOps.pad(image, (max(image.size),) * 2, color=grey)
        return self.processor(image, return_tensors="np")["pixel_values"][0]

    @cached_property
    def processor(self) -> Any:
        import transformers

        vision, side = self._vision, self._vision.image_size
        square = {"height": side, "width": side}
        options = {"image_mean": vision.image_mean, "image_std": vision.image_std, "resample": vision.resample}
        if vision.center_crop:
            return transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=square, **options)
        return transformers.SiglipImageProcessorPil(size=square, **options)
