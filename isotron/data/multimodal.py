"""Conversations about pictures, in LLaVA's JSON form."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from isotron.configs.data import Split, Truncation
from isotron.configs.vision import NevaArchitecture, NevaData
from isotron.data import builtin
from isotron.data.chat_templates import llava_chat
from isotron.data.context import DataContext
from isotron.data.encoding import Draft, Encoded, Encoder, Piece
from isotron.data.images import ImageFolder, Pixels
from isotron.data.messages import read_conversation
from isotron.data.record_sets import RecordSet, encode_file, encode_records
from isotron.data.records import BadRecordError, Record, as_text
from isotron.data.samples import IMAGE_TOKEN, Mixture, Sample, next_token_sample
from isotron.data.tokenizer import adds_bos, special_token
from isotron.errors import IsotronError
from isotron.seeding import derive_seed

PLACEHOLDER = "<image>"


class PictureChatEncoder(Encoder):
    def __init__(
        self, architecture: NevaArchitecture, context: DataContext, max_length: int | None, images: ImageFolder
    ) -> None:
        tokenizer, self._image_length = context.tokenizer, architecture.vision.num_tokens
        default = context.length_limit(None, "") + self._image_length
        limit = context.length_limit(max_length or min(default, context.positions), "model.data.max_seq_length")
        super().__init__(tokenizer, limit, Truncation(), special_token(adds_bos(tokenizer), tokenizer.bos_id, ""))
        self.chat = llava_chat(tokenizer, architecture.conv_template)
        self.images, self.pixels = images, Pixels(architecture.vision, architecture.image_aspect_ratio)

    def draft(self, record: Record) -> Draft:
        messages, given = read_conversation(record), record.get("image") or []
        names = [as_text(name, "the field 'image'") for name in (given if isinstance(given, list) else [given])]
        if any(PLACEHOLDER in message["content"] for message in messages if message["role"] != "user"):
            raise BadRecordError(f"only the user's turns may have {PLACEHOLDER}.")
        return Draft([self.expand(self.chat.piece(messages), len(names))], {"images": names})

    def expand(self, whole: Piece, num_images: int) -> list[Piece]:
        """Each placeholder gives way to a position for each of its picture's features."""
        texts = whole.text.split(PLACEHOLDER)
        if len(texts) - 1 != num_images:
            raise BadRecordError(f"it has {num_images} images, but {PLACEHOLDER} {len(texts) - 1} times.")
        pieces, shift = [], 0
        for text in texts:
            spans = [(start - shift, stop - shift) for start, stop in whole.spans if 0 <= start - shift < len(text)]
            pieces += [Piece(text, spans=spans), Piece(ids=[IMAGE_TOKEN] * self._image_length)]
            shift += len(text) + len(PLACEHOLDER)
        return pieces[:-1]

    def sample(self, row: Encoded) -> Sample:
        loaders = [partial(self._load, row.origin, name) for name in row.fields["images"]]
        ids, supervised = row.ids[0], row.supervised[0]
        if len(ids) and ids[-1] == IMAGE_TOKEN:  # The last token is only predicted, and a picture must stay whole.
            ids, supervised = np.append(ids, 0), np.append(supervised, False)
        return self.with_images(next_token_sample(row.origin, ids, supervised), loaders)

    def with_images(self, sample: Sample, loaders: Sequence[Callable[[], np.ndarray]]) -> Sample:
        """Without those that truncation cut off."""
        return replace(sample, images=loaders[: np.count_nonzero(sample.tokens == IMAGE_TOKEN) // self._image_length])

    def _load(self, origin: str, name: str) -> np.ndarray:
        try:
            return self.pixels(self.images.open(name))
        except BadRecordError as problem:
            raise IsotronError(f"{origin}: {problem}") from problem


def load_picture_chats(config: NevaData, split: Split, architecture: NevaArchitecture, context: DataContext) -> Mixture:
    if config.is_built_in:
        encoder = PictureChatEncoder(architecture, context, config.max_seq_length, builtin.Shapes(Path()))
        rows = encode_records(builtin.picture_chats(split), encoder)
        return Mixture([RecordSet(f"built-in {split} data", rows, encoder, context)], shuffle=config.shuffle)
    holds_out = config.held_out_fraction > 0 and split != "test"
    source: Split = "train" if holds_out else split
    if (name := config.path(source)) is None:
        return Mixture([])
    folder = Path(config.image_folder).expanduser() if config.image_folder else Path(name).expanduser().parent
    encoder = PictureChatEncoder(architecture, context, config.max_seq_length, ImageFolder(folder))
    rows = encode_file(name, config.keys_for(source), encoder)
    if holds_out and rows:
        is_held_out = _held_out(rows, config.held_out_fraction, name)
        rows = [rows[i] for i in np.flatnonzero(is_held_out == (split == "validation"))]
        name += " (held out)" * (split == "validation")
    encoder.images.require_readable((row.origin, image) for row in rows for image in row.fields["images"])
    return Mixture([RecordSet(name, rows, encoder, context)], shuffle=config.shuffle)


def _held_out(rows: Sequence[Encoded], fraction: float, name: str) -> np.ndarray:
    """By a hash of the picture's name, so that no picture is on both sides, whatever the seed or the order."""
    subjects = (row.fields["images"][:1] or row.ids[0].tolist() for row in rows)
    hashes = np.array([derive_seed(0, json.dumps(subject)) for subject in subjects])
    distinct = np.unique(hashes)
    if (count := math.ceil(fraction * len(distinct))) == len(distinct):
        raise IsotronError(f"{name} has too few pictures to hold any out. Set model.data.validation_fraction=0.")
    return hashes < distinct[count]
