"""Tiny random encoders, as transformers and sentence-transformers store them."""

import json
from pathlib import Path

import torch
import transformers

from isotron.data.text.frame import add_frame
from isotron.data.text.tokenizer import byte_tokenizer, with_special_tokens
from tests.support.reference import randomised

PREFIXES = {"bert": "Bert", "megatron-bert": "MegatronBert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
LABELS = ("zebra", "ant", "émeu")
POSITIONS = 40
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOKENS = {"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]", "pad_token": "[PAD]"}


def save_encoder(model_type, ending, folder="model", labels=LABELS, pooler=None, **options):
    """`ending` is that of the class's name. The model comes back in double precision."""
    tokenizer = with_special_tokens(byte_tokenizer(), _TOKENS, 0)
    add_frame(tokenizer)
    tokenizer.backend.save_pretrained(folder)
    padding = tokenizer.backend.pad_token_id
    offset = padding + 1 if "roberta" in model_type else 0
    options = {"id2label": dict(enumerate(labels)), "pad_token_id": padding, **_SIZES, **options}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=tokenizer.vocab_size, max_position_embeddings=POSITIONS + offset, **options
    )
    arguments = {} if pooler is None else {"add_pooling_layer": pooler}
    model = randomised(getattr(transformers, PREFIXES[model_type] + ending)(config, **arguments))
    model.save_pretrained(folder)
    return model.double().eval()


def write_json(path, values):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(values))


def edit_json(path, **changes):
    before = json.loads(Path(path).read_text()) if Path(path).exists() else {}
    write_json(path, before | changes)


def add_modules(folder, pooling, *more, package="sentence_transformers.models"):
    """`pooling` is that module's config, and `more` are the classes of those after it."""
    kinds = ["Transformer", "Pooling", *more]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"{package}.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    write_json(f"{folder}/modules.json", modules)
    write_json(f"{folder}/1_Pooling/config.json", pooling)


def inputs():
    """Uneven rows, each with both token types."""
    ids = torch.arange(36).view(3, 12) * 7
    mask = (torch.arange(12) < torch.tensor([[12], [5], [9]])).long()
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": (torch.arange(12) > 2).long().expand(3, 12)}
