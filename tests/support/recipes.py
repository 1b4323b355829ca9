"""A task for every recipe, with transformers' step as the reference.

T5 is Flan-T5, which has no ReLU. In half precision, a unit on the wrong side of that kink outweighs all other rounding.
"""

import torch
from torch.nn.functional import cross_entropy

from isotron.data.corpus.indexed import write_corpus
from isotron.data.text.tokenizer import byte_tokenizer
from tests.support import reference
from tests.support.bert_tasks import Embed, MultiLabel, Tag
from tests.support.objectives import OBJECTIVE_TASKS
from tests.support.runs import UNEVEN_ROWS, bare_model
from tests.support.tasks import EOS, GPT, Bert, FlanT5, Neva


class OnACorpus:
    """The windows and their masks are random, so the samples are Isotron's. Their own tests are elsewhere."""

    def save(self):
        super().save()
        with write_corpus(prefix := str(self.folder / "corpus"), reference.VOCAB_SIZE) as corpus:
            for row in 3 * UNEVEN_ROWS:
                corpus.add([[*byte_tokenizer().text_to_ids(f"{row['input']} {row['output']}"), EOS]])
        self.data = [f"model.data.data_prefix={{train:{prefix}}}", "model.data.seq_length=40", *self.settings]

    def losses(self, model, split):
        losses = []
        for sample in bare_model(self.recipe, *self.overrides)._runtime.data.training.batch(0).samples:
            tokens, labels = torch.tensor(sample.tokens)[None], torch.tensor(sample.labels["lm"])
            if sample.source is None:
                logits = model(tokens).logits
            else:
                logits = model(torch.tensor(sample.source)[None], decoder_input_ids=tokens).logits
            losses.append(cross_entropy(logits[0], labels, reduction="none")[labels >= 0])
        return [losses]


class GPTPretraining(OnACorpus, GPT):
    recipe, settings = "gpt_pretrain", ("model.data.eod_mask_loss=true",)


class T5Pretraining(OnACorpus, FlanT5):
    recipe, settings, sentinels = "t5_pretrain", (), 20


class NevaPretraining(Neva):
    recipe = "neva_pretrain"

    def save(self):
        super().save()
        self.data += ["model.data.conv_template=v1", "model.mm_cfg.vision_encoder.freeze=true"]

    def expected_step(self, dtype=torch.float64):
        whole = super().expected_step(dtype)
        gradient = {name: tensor for name, tensor in whole.gradient.items() if name.startswith("projector.")}
        return reference.Expected(whole.loss, gradient)


_TASKS = [GPT, GPTPretraining, *(OBJECTIVE_TASKS[name] for name in ("dpo", "kto", "reward"))]
_TASKS += [Bert, MultiLabel, Tag, Embed]
RECIPE_TASKS = {task.recipe: task for task in [*_TASKS, T5Pretraining, FlanT5, NevaPretraining, Neva]}
