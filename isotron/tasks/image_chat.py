"""Trains NeVA on conversations about images."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from isotron.configs.data import Split, Truncation
from isotron.configs.model import ModelConfig
from isotron.configs.vision import NevaArchitecture, NevaData, NevaOptions
from isotron.data import builtin
from isotron.data.context import DataContext
from isotron.data.holdout import HELD_OUT
from isotron.data.records import notes
from isotron.data.records.cache import TokenTable
from isotron.data.records.dataset import RecordDataset, encode_file, encode_records
from isotron.data.records.encoding import Formatter, Tokenized
from isotron.data.records.formats import CHAT, COMPLETION, PROMPT, as_conversation
from isotron.data.records.messages import CONVERSATION_FIELDS
from isotron.data.records.reading import Need
from isotron.data.records.record import BadRecordError, Record, errors_at
from isotron.data.samples import IMAGE_TOKEN, Mixture, Sample, joined_sample, next_token_sample
from isotron.data.text.chat.built_in import llava_source
from isotron.data.text.chat.conversation import PLACEHOLDER, Conversation
from isotron.data.text.chat.defaults import set_template_arguments
from isotron.data.text.chat.masks import Chat
from isotron.data.text.piece import Piece
from isotron.data.text.tokenizer import Tokenizer, adds_bos, special_token
from isotron.data.vision.images import (
    ImageFolder,
    ImagePreprocessor,
    check_images,
    image_name,
    match_images,
    short_name,
)
from isotron.errors import IsotronError
from isotron.seeding import derive_seed
from isotron.tasks.base import Task


class ImageChatFormatter(Formatter):
    field_names = ("image", "images", *CONVERSATION_FIELDS, "query", "response")
    needs = (
        Need("image", "image", ["images"]),
        CHAT,
        replace(PROMPT, name="query"),
        replace(COMPLETION, name="response"),
    )

    def __init__(self, config: NevaData, context: DataContext, images: ImageFolder) -> None:
        architecture = context.architecture
        assert isinstance(architecture, NevaArchitecture)
        tokenizer = context.tokenizer
        template = architecture.conv_template
        self._image_length = architecture.vision.num_tokens
        limit = context.length_limit(config.max_seq_length, "model.data.max_seq_length")
        bos = special_token(adds_bos(tokenizer), tokenizer.bos_id, "")
        truncation = Truncation(on_overlong=config.on_overlong)
        super().__init__(context, limit, truncation, bos, self._image_length, template, config.chat_template_kwargs)
        source = llava_source(tokenizer, template)
        name = f"model.data.conv_template={template}" if source else "the tokenizer's chat template"
        self.chat = Chat(tokenizer, source, name, config.chat_template_kwargs, self.special_tokens)
        self._replaces_template = template == "auto" and bool(source and tokenizer.backend.chat_template)
        self.images = images
        self.pixels = ImagePreprocessor(architecture.vision, architecture.image_aspect_ratio)

    def sequences(self, record: Record) -> list[Sequence[Piece]]:
        conversation, names = self._read(record)
        pieces = self.chat.pieces(conversation, self.is_too_long)
        # A sequence that ends before the chat does has only the images up to that point.
        is_whole = len(pieces) == 1 and conversation.turns[-1].supervised
        counts = [len(names) if is_whole else min(piece.text.count(PLACEHOLDER), len(names)) for piece in pieces]
        return list(map(self.expand, pieces, counts))

    def kept_fields(self, record: Record) -> dict[str, Any]:
        """Keep the images' names, and the `subjects` (those names, or else the text) that decide the held-out split."""
        conversation, names = self._read(record)
        texts = (turn.content for turn in conversation.turns)
        subjects = list(map(short_name, names)) or [str(derive_seed(0, *texts))]
        return {"images": names, "subjects": subjects, **super().kept_fields(record)}

    def match_images(self, conversation: Conversation, record: Record) -> tuple[Conversation, list[Any]]:
        if self._replaces_template:
            record.notes.add(notes.REPLACED_TEMPLATE)
        return match_images(conversation, record)

    def expand(self, whole: Piece, num_images: int) -> list[Piece]:
        """Replace each image placeholder with a position for each of the image's features."""
        texts = whole.text.split(PLACEHOLDER)
        if len(texts) - 1 != num_images:
            raise BadRecordError(f"it has {num_images} images, but its chat has {PLACEHOLDER} {len(texts) - 1} times.")
        pieces = []
        start = 0
        for text in texts:
            pieces += [whole.excerpt(start, start + len(text)), Piece(ids=[IMAGE_TOKEN] * self._image_length)]
            start += len(text) + len(PLACEHOLDER)
        return pieces[:-1]

    def _read(self, record: Record) -> tuple[Conversation, list[str]]:
        conversation, images = self.match_images(as_conversation(record), record)
        return conversation, list(map(image_name, images))

    def sample(self, row: Tokenized) -> Sample:
        loaders = [partial(self._load, row.origin, name) for name in row.fields["images"]]
        sequences = []
        for ids, supervised in zip(row.ids, row.supervised, strict=True):
            if len(ids) and ids[-1] == IMAGE_TOKEN:  # The last token is only predicted, and an image must stay whole.
                ids = np.append(ids, 0)
                supervised = np.append(supervised, False)
            sequences.append(self.with_images(next_token_sample(row.origin, ids, supervised), loaders))
        return joined_sample(sequences, row.sides)

    def with_images(self, sample: Sample, loaders: Sequence[Callable[[], np.ndarray]]) -> Sample:
        """Attach the images to the sample, except those that truncation removed."""
        return replace(sample, images=loaders[: int((sample.tokens == IMAGE_TOKEN).sum()) // self._image_length])

    def _load(self, origin: str, name: str) -> np.ndarray:
        with errors_at(origin):
            return self.pixels(self.images.open(name))


class ImageChatTask(Task):
    kind = "neva"
    data_class = NevaData
    data: NevaData

    def configure_tokenizer(self, tokenizer: Tokenizer) -> None:
        set_template_arguments(tokenizer, self.data.chat_template_kwargs)

    def load_split(self, split: Split, context: DataContext) -> Mixture:
        data = self.data
        if data.is_built_in:
            # This is not among the config's problems, since the trainer may yet be given records.
            if data.image_folder or data.validation_fraction:
                key = "image_folder" if data.image_folder else "validation_fraction"
                raise IsotronError(f"model.data.{key} needs model.data.data_path.")
            formatter = ImageChatFormatter(data, context, builtin.Shapes(Path()))
            table = encode_records(f"built-in {split} data", builtin.image_chats(split), formatter)
            return Mixture([RecordDataset(table, formatter, context)], shuffle=data.shuffle)

        holds_out = data.held_out_fraction > 0 and split != "test"
        source: Split = "train" if holds_out else split
        name = data.path(source)
        if name is None:
            return Mixture([])
        folder = Path(data.image_folder).expanduser() if data.image_folder else Path(name).expanduser().parent
        formatter = ImageChatFormatter(data, context, ImageFolder(folder))
        table = encode_file(name, data.keys_for(source), formatter, context)
        chosen = None
        if holds_out and len(table):
            chosen = _held_out(table, data.held_out_fraction) == (split == "validation")
        note = HELD_OUT if holds_out and split == "validation" else ""
        dataset = RecordDataset(table, formatter, context, chosen, note)

        def image_names() -> Iterator[tuple[str, str]]:
            return ((table.origin(row), each) for row in dataset.rows.tolist() for each in table.fields(row)["images"])

        content = check_images(formatter.images, image_names, dataset.fingerprint(), context)
        if split == "train" and not any(image_names()) and not trains_language(self.config):
            raise IsotronError(f"{name} has no image, and the language model is frozen, so nothing could be learnt.")
        return Mixture([dataset], shuffle=data.shuffle, contents={"model.data.image_folder": lambda: content})

    def scoring_formatter(self, prompt_template: str | None, context: DataContext) -> ImageChatFormatter:
        if prompt_template is not None:
            raise IsotronError("NeVA scores conversations, and has no use for a prompt_template.")
        length = self.data.max_seq_length or context.positions
        data = replace(self.data, on_overlong="truncate", max_seq_length=length)
        return ImageChatFormatter(data, context, ImageFolder(Path(data.image_folder or "").expanduser()))


def trains_language(config: ModelConfig) -> bool:
    assert isinstance(config.options, NevaOptions)
    return not config.options.mm_cfg.llm.freeze or config.peft.lora is not None


def _held_out(table: TokenTable, fraction: float) -> np.ndarray:
    """Choose validation rows by a hash of their images' names, so that no seed or order puts an image in both sets."""
    subjects = [table.fields(row)["subjects"] for row in range(len(table))]
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        """Find the name that stands for all images that are linked by appearing in one record."""
        while name in leaders:
            leaders[name] = name = leaders.get(leaders[name], leaders[name])
        return name

    for names in subjects:
        first, *others = sorted(set(map(leader, names)))
        leaders.update(dict.fromkeys(others, first))
    hashes = np.array([derive_seed(0, leader(names[0])) for names in subjects])
    distinct = np.unique(hashes)
    if (count := math.ceil(fraction * len(distinct))) == len(distinct):
        raise IsotronError(f"{table.name} has too few images to hold any out. Set model.data.validation_fraction=0.")
    return hashes < distinct[count]
