"""A whole task in one file: the model answers each prompt twice, and learns a frozen teacher's view of its answers."""

from dataclasses import dataclass

import numpy as np

from isotron.configs.generation import GenerationConfig
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.samples import NO_LABEL, Sample, main_term, next_token_sample
from isotron.generation.sampling import Generation, Prompt
from isotron.losses import Objective
from isotron.parallel.groups import all_gather_objects
from isotron.seeding import derive_seed
from isotron.tasks.sft import FineTuningTask

TEACHER = "model.objective.teacher"
ANSWERS = 2


@dataclass
class Imitation(Objective):
    teacher: str

    def __call__(self, batch):
        return (batch.log_probs - batch.fields["teacher"]).square() / 2


class DistillationTask(FineTuningTask):
    def applies(self):
        return isinstance(self.objective, Imitation)

    def frozen_models(self):
        return {TEACHER: self.objective.teacher}

    def load_split(self, split, context):
        self.tokenizer = context.tokenizer
        return super().load_split(split, context)

    def make_batch(self, engine, batch, step):
        """Each data rank generates its share of the answers, and then all ranks get them all."""
        data = engine.groups.data
        total = ANSWERS * len(batch.samples)
        numbers = range(data.rank(), total, data.size())
        own = {
            n: self.answer(engine, batch.samples[n // ANSWERS], derive_seed(self.config.seed, step, n)) for n in numbers
        }
        answers = {number: sample for part in all_gather_objects(own, data) for number, sample in part.items()}
        samples = [answers[number] for number in range(total)]
        return GlobalBatch.weighted(samples, self.config.loss.reduction, self.config.micro_batch_size)

    def answer(self, engine, sample, seed):
        """Replace the sample's answer with one of the model's own, which may be as long."""
        if sample.is_masked:
            return sample
        tokens = sample.tokens[: np.argmax(main_term(sample.labels) != NO_LABEL) + 1]
        prompt = Prompt(Sample(origin=sample.origin, tokens=tokens, labels={}), "", None, sample.num_targets, seed)
        config = GenerationConfig(use_greedy=False)
        (ids,) = Generation(engine, self.tokenizer, config).run([prompt])["token_ids"]
        return next_token_sample(sample.origin, np.array(ids), np.arange(len(ids)) >= len(tokens))

    def extra_fields(self, engine, batch):
        return {"teacher": engine.frozen[TEACHER].score(batch).log_probs}
