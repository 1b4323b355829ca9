"""Greedy generation in fp32, against transformers'."""

import json
from statistics import median
from typing import Any

from benchmarks.harness import Setup, as_source, device, now, print_table, run_alone, with_spread

NEW_TOKENS = 32
BATCH_SIZES = (1, 8)


def compare(setup: Setup) -> None:
    prompts = [json.loads(line)["input"][:200] for line in setup.data.read_text().splitlines()[: max(BATCH_SIZES)]]
    rounds = [
        [run_alone("generation.run", model=setup.gpt, prompts=prompts, is_ours=flag)["runs"] for flag in (True, False)]
        for _ in range(setup.rounds)
    ]
    rows = []
    for i, size in enumerate(BATCH_SIZES):
        ours, theirs = ([size * NEW_TOKENS / each[side][i]["seconds"] for each in rounds] for side in (0, 1))
        agree = all(each[0][i]["tokens"] == each[1][i]["tokens"] for each in rounds)
        lead = f"{median(ours) / median(theirs):.2f}x"
        rows.append([str(size), with_spread(ours, ".1f"), with_spread(theirs, ".1f"), lead, "yes" if agree else "NO"])
    header = ["prompts", "Isotron, tokens/s", "transformers", "Isotron's lead", "same tokens"]
    print_table(f"Generating {NEW_TOKENS} tokens with {setup.gpt}", header, rows)


def run(model: str, prompts: list[str], is_ours: bool) -> dict[str, Any]:
    generate = _ours(model) if is_ours else _theirs(model)
    runs = []
    generate(prompts[:1], 2)
    for size in BATCH_SIZES:
        start = now()
        tokens = [ids[-NEW_TOKENS:] for ids in generate(prompts[:size], NEW_TOKENS)]
        runs.append({"seconds": now() - start, "tokens": tokens})
    return {"runs": runs}


def _ours(name: str) -> Any:
    from isotron.models import MegatronGPTModel

    model = MegatronGPTModel.restore_from(as_source(name), map_location=device())
    return lambda prompts, count: model.generate(prompts, {"max_length": count, "min_length": count})["token_ids"]


def _theirs(name: str) -> Any:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(device())

    def generate(prompts: list[str], count: int) -> list[list[int]]:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device())
        return model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, do_sample=False).tolist()

    return generate
