"""Prepares an encoder's architecture and tokenizer for export."""

import copy
from dataclasses import replace
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel

from isotron.configs.architecture import BertArchitecture
from isotron.convert.hf.architectures.shared.bert_like import label_head_of
from isotron.data.text.frame import add_frame
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import warn_once


def as_in_transformers(architecture: BertArchitecture) -> BertArchitecture:
    """Drop what transformers' model lacks: sentence-transformers' settings, and an unused pooler.

    Only BERT's own kind of pooler, with a tanh, is part of a model without a head.
    """
    if head := label_head_of(architecture):
        head = replace(head, activation=None, prompts={}, default_prompt_name=None)
    architecture = replace(architecture, head=head)
    if architecture.add_lm_head or (head is None and architecture.pooler_activation != "tanh"):
        architecture = replace(architecture, add_pooler=False)
    is_roberta = architecture.position_offset > 0  # RoBERTa's and MPNet's word heads also use the exact GELU.
    if is_roberta or not architecture.lm_head_activation or not architecture.activation.startswith("gelu"):
        return architecture
    if architecture.activation == "gelu-tanh":
        warn_once(
            "transformers' BERT has one activation, so the masked-word head gets GELU's tanh form, as the layers have. "
            "That is within 5e-4 of the exact form. Only the word logits change."
        )
    return replace(architecture, lm_head_activation=None)


def exported_tokenizer(tokenizer: Tokenizer, architecture: BertArchitecture) -> Any:
    """Copy the tokenizer, set up so that a plain call in transformers gives the inputs that Isotron builds."""
    backend = copy.deepcopy(tokenizer.backend)
    add_frame(Tokenizer(backend))
    types = ["token_type_ids"] if architecture.num_tokentypes > 1 else []
    backend.model_input_names = ["input_ids", *types, "attention_mask"]
    head = architecture.head
    backend.model_max_length = (head and head.max_seq_length) or architecture.position_limit
    backend.padding_side = "right"
    if head:
        backend.truncation_side = backend.init_kwargs["truncation_side"] = head.truncation_method
    if backend.pad_token is None:  # Padding is masked, so any token will do.
        backend.pad_token = backend.eos_token or backend.sep_token
    if architecture.position_offset and backend.pad_token_id != architecture.position_offset - 1:
        warn_once(
            f"transformers gives no position to the token {architecture.position_offset - 1}, which it treats as this "
            "model's padding. The tokenizer pads with another, so a text that has that token gets other outputs there."
        )
    splitter = backend.backend_tokenizer.pre_tokenizer if backend.is_fast else None
    if head and head.task == "tag" and isinstance(splitter, ByteLevel):
        # A tagger was trained with a space before each word, which is_split_into_words does not add by itself.
        splitter.add_prefix_space = True
        backend.add_prefix_space = True
        backend.init_kwargs["add_prefix_space"] = True
    return backend
