"""Dropout's masks from their definition, in Python's integers, and transformers' GPT-2 with them."""

from unittest.mock import patch

import torch

from isotron.seeding import derive_seed
from tests.support import reference

SITES = {
    "attn.attn_dropout": "self_attention.core_attention",
    "attn.resid_dropout": "self_attn_bda",
    "mlp.dropout": "mlp_bda",
}


def splitmix(seed, counter):
    state = (seed + counter * 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def factors(seed, place, channels, prob):
    """Return the factors by which dropout multiplies a vector's first `channels`."""
    stream, dropped = splitmix(seed, place), round(prob * 2**16)
    draws = [splitmix(stream, counter) for counter in range(-(-channels // 4))]
    outcomes = [(draws[i // 4] >> 16 * (i % 4)) % 2**16 ^ 2**15 for i in range(channels)]
    return [(outcome >= dropped) / (1 - dropped / 2**16) for outcome in outcomes]


def expected_step(folder, rows, prob, dtype=torch.float64, seed=1234, step=0):
    """One sample at a time."""
    model = reference.load(folder).to(dtype)
    sites = {"transformer.drop": "embedding_dropout"}
    for i in range(model.config.n_layer):
        sites |= {f"transformer.h.{i}.{theirs}": f"decoder.{i + 1}.{ours}.dropout" for theirs, ours in SITES.items()}
    losses = []

    def dropped(site, values):
        site_seed, sample = derive_seed(derive_seed(seed, "dropout", step), site), len(losses) << 32
        heads = values.shape[1] if values.ndim == 4 else 1
        places = [(head << 54) + sample + token for head in range(heads) for token in range(values.shape[-2])]
        mask = [factors(site_seed, place, values.shape[-1], prob) for place in places]
        return values * torch.tensor(mask, dtype=values.dtype).view(values.shape)

    def attend(module, query, key, value, *_, **__):
        unseen = torch.full([query.shape[2]] * 2, -torch.inf, dtype=dtype).triu(1)
        probs = (query @ key.mT / query.shape[3] ** 0.5 + unseen).softmax(-1)
        return (module.attn_dropout(probs) @ value).transpose(1, 2), None

    for theirs, ours in sites.items():
        model.get_submodule(theirs).register_forward_hook(lambda _, inputs, __, site=ours: dropped(site, inputs[0]))
    with patch("transformers.models.gpt2.modeling_gpt2.eager_attention_forward", attend):
        for row in rows:
            losses += reference.answer_losses(model, folder, [row])
    return reference.Expected.of(reference.reduce(losses), model, folder)
