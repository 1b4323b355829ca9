"""Turns a picture into what a vision tower takes."""

from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from isotron.configs.vision import VisionArchitecture

_LARGEST_CANVAS = 2**25
"""In pixels. Padding or enlarging a long, thin picture would need many times its own memory."""


class Pixels:
    def __init__(self, vision: VisionArchitecture, aspect_ratio: str) -> None:
        self._vision = vision
        self._pads = aspect_ratio == "pad"

    def __call__(self, image: Image.Image) -> np.ndarray:
        """`[3, size, size]`, normalised."""
        if self._pads:
            image = self._padded(image)
        return self.processor(self._resized(image), return_tensors="np")["pixel_values"][0]

    def _padded(self, image: Image.Image) -> Image.Image:
        if max(image.size) ** 2 > _LARGEST_CANVAS:
            scale = self._vision.image_size / max(image.size)
            width, height = (max(round(length * scale), 1) for length in image.size)
            image = image.resize((width, height), self._vision.resample)
        grey = tuple(int(255 * mean) for mean in self._vision.image_mean)
        return ImageOps.pad(image, (max(image.size),) * 2, color=grey)

    def _resized(self, image: Image.Image) -> Image.Image:
        """As the processor would, but before it has made its several copies of the whole picture."""
        side = self._vision.image_size
        if not self._vision.center_crop:
            return image.resize((side, side), self._vision.resample)
        shortest = min(image.size)
        width, height = (int(side * length / shortest) for length in image.size)
        if width * height <= _LARGEST_CANVAS:
            return image.resize((width, height), self._vision.resample)
        left, top = ((length - shortest) / 2 for length in image.size)
        return image.resize((side, side), self._vision.resample, box=(left, top, left + shortest, top + shortest))

    @cached_property
    def processor(self) -> Any:
        import transformers

        vision = self._vision
        side = self._vision.image_size
        square = {"height": side, "width": side}
        options = {"image_mean": vision.image_mean, "image_std": vision.image_std, "resample": vision.resample}
        if vision.center_crop:
            return transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=square, **options)
        return transformers.SiglipImageProcessorPil(size=square, **options)
