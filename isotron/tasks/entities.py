"""Finds the entities in a sentence's tags, whichever scheme they are written in, and scores them."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_PREFIXED = re.compile(r"(?P<role>[BIESLUMW])[-_](?P<kind>.+)", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<kind>.+)[-_](?P<role>[BIESLUMW])")
_BARE = re.compile(r"(?P<role>[BIESLUMW])(?P<kind>)", re.IGNORECASE)
_STARTING = "BSUW"
_ENDING = "ELSUW"


class EntityTag(NamedTuple):
    kind: str | None
    """The type of the entity, or None outside any."""
    starts: bool = False
    ends: bool = False


def entity_tags(labels: Sequence[str]) -> list[EntityTag] | None:
    """Return what each of a tagger's labels says of its word, or None if they mark no entities."""
    inside = [label for label in labels if label.upper() != "O"]
    has_bare_scheme = bool({"B", "I"} & {label.upper() for label in inside}) and all(map(_BARE.fullmatch, inside))
    patterns = [_BARE] if has_bare_scheme else [_PREFIXED, _SUFFIXED]
    pattern = max(patterns, key=lambda each: sum(bool(each.fullmatch(label)) for label in inside))
    matches = {label: match for label in inside if (match := pattern.fullmatch(label))}
    # In the IO scheme a tag may be just the type. Tag sets of single letters have an O that is a part of speech.
    are_types = len(inside) < len(labels) and all(len(label) > 1 for label in inside)
    if not inside or not (2 * len(matches) >= len(inside) or are_types):
        return None
    tags = {label: EntityTag(label) for label in inside}
    for label, match in matches.items():
        role = match["role"].upper()
        tags[label] = EntityTag(match["kind"], role in _STARTING, role in _ENDING)
    return [tags.get(label, EntityTag(None)) for label in labels]


def entity_scores(predicted: Sequence[Sequence[EntityTag]], wanted: Sequence[Sequence[EntityTag]]) -> dict[str, float]:
    """Score sentences as CoNLL does: an entity is right only with its exact span and type."""
    from seqscore.scoring import score_label_sequences

    sides = [[list(_as_bio(sentence)) for sentence in side] for side in (predicted, wanted)]
    entities, _ = score_label_sequences(sides[0], sides[1], "BIO", repair=None)
    return {"f1": entities.f1, "precision": entities.precision, "recall": entities.recall}


def _as_bio(sentence: Sequence[EntityTag]) -> Iterator[str]:
    """Rewrite tags of any scheme as valid BIO. As in CoNLL's script, an entity also starts where the type changes."""
    before = EntityTag(None)
    for tag in sentence:
        is_first = tag.starts or before.ends or before.kind != tag.kind
        yield "O" if tag.kind is None else f"{'B' if is_first else 'I'}-{tag.kind or 'ENTITY'}"
        before = tag
