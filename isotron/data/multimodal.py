"""Conversations about pictures, in LLaVA's JSON form."""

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
from isotron.data.store import Store
from isotron.data.tokenizer import adds_bos, special_token
from isotron.errors import IsotronError
from isotron.seeding import derive_seed

PLACEHOLDER = "<image>"


class PictureChatEncoder(Encoder):
    field_names = ("image", "conversations", "messages")

    def __init__(
        self, config: NevaData, architecture: NevaArchitecture, context: DataContext, images: ImageFolder
    ) -> None:
        tokenizer, self._image_length = context.tokenizer, architecture.vision.num_tokens
        default = min(context.length_limit(None, "") + self._image_length, context.positions)
        limit = context.length_limit(config.max_seq_length or default, "model.data.max_seq_length")
        bos = special_token(adds_bos(tokenizer), tokenizer.bos_id, "")
        truncation = Truncation(on_overlong=config.on_overlong)
        super().__init__(context, limit, truncation, bos, self._image_length, architecture.conv_template)
        self.chat = llava_chat(tokenizer, architecture.conv_template)
        self.images, self.pixels = images, Pixels(architecture.vision, architecture.image_aspect_ratio)

    def draft(self, record: Record) -> Draft:
        messages, given = read_conversation(record), record.get("image") or []
        names = [as_text(name, "the field 'image'") for name in (given if isinstance(given, list) else [given])]
        if any(PLACEHOLDER in message["content"] for message in messages if message["role"] != "user"):
            raise BadRecordError(f"only the user's turns may have {PLACEHOLDER}.")
        subjects = names or [str(derive_seed(0, *(message["content"] for message in messages)))]
        return Draft([self.expand(self.chat.piece(messages), len(names))], {"images": names, "subjects": subjects})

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
        return replace(sample, images=loaders[: int((sample.tokens == IMAGE_TOKEN).sum()) // self._image_length])

    def _load(self, origin: str, name: str) -> np.ndarray:
        try:
            return self.pixels(self.images.open(name))
        except BadRecordError as problem:
            raise IsotronError(f"{origin}: {problem}") from problem


def load_picture_chats(
    config: NevaData, split: Split, architecture: NevaArchitecture, context: DataContext, trains_language: bool
) -> Mixture:
    if config.is_built_in:
        encoder = PictureChatEncoder(config, architecture, context, builtin.Shapes(Path()))
        store = encode_records(f"built-in {split} data", builtin.picture_chats(split), encoder)
        return Mixture([RecordSet(store, encoder, context)], shuffle=config.shuffle)
    holds_out = config.held_out_fraction > 0 and split != "test"
    source: Split = "train" if holds_out else split
    if (name := config.path(source)) is None:
        return Mixture([])
    folder = Path(config.image_folder).expanduser() if config.image_folder else Path(name).expanduser().parent
    encoder = PictureChatEncoder(config, architecture, context, ImageFolder(folder))
    store, chosen = encode_file(name, config.keys_for(source), encoder, context), None
    if holds_out and len(store):
        chosen = _held_out(store, config.held_out_fraction) == (split == "validation")
    rows = RecordSet(store, encoder, context, chosen, " (held out)" * (holds_out and split == "validation"))
    pictures = [(store.origin(row), image) for row in rows.rows.tolist() for image in store.fields(row)["images"]]
    encoder.images.require_readable(pictures, context)
    if split == "train" and not pictures and not trains_language:
        raise IsotronError(f"{name} has no picture, and the language model is frozen, so nothing could be learnt.")
    return Mixture([rows], shuffle=config.shuffle)


def _held_out(store: Store, fraction: float) -> np.ndarray:
    """By a hash of the pictures' names, so that no picture is on both sides, whatever the seed or the order."""
    subjects, leaders = [store.fields(row)["subjects"] for row in range(len(store))], dict[str, str]()

    def leader(name: str) -> str:
        """Pictures that appear together go together, under the first of their names."""
        while name in leaders:
            leaders[name] = name = leaders.get(leaders[name], leaders[name])
        return name

    for names in subjects:
        first, *others = sorted(set(map(leader, names)))
        leaders.update(dict.fromkeys(others, first))
    hashes = np.array([derive_seed(0, leader(names[0])) for names in subjects])
    distinct = np.unique(hashes)
    if (count := math.ceil(fraction * len(distinct))) == len(distinct):
        raise IsotronError(f"{store.name} has too few pictures to hold any out. Set model.data.validation_fraction=0.")
    return hashes < distinct[count]
