"""Weights of records and turns, against transformers on one answer at a time, at each kind of layout."""

import json
from functools import cache

import pytest
import torch
from torch.nn.functional import cross_entropy, logsigmoid

from isotron.data.text.tokenizer import byte_tokenizer
from tests.data.text.test_served_chats import FORGETFUL, thought
from tests.support import balancing, reference
from tests.support.objectives import Labels, Preferences, Rewards, Rollouts, log_probs
from tests.support.pretend_runs import second_step
from tests.support.ranks import CP2, INTERLEAVED, PP2, SP, TP2
from tests.support.runs import BRANCHING_ROWS, on_rows, only_on_cpu, take_steps, validate, write_jsonl
from tests.support.shown import assistant, user
from tests.support.tasks import T5, Neva

MAX_LENGTH = 60
SYSTEM = {"role": "system", "content": "Be brief."}
CHATS = [
    # The template drops earlier reasoning, so this chat becomes three sequences.
    ([user("a"), thought("b", "x", weight=3), user("c"), thought("dd", "y"), user("e"), thought("f", "z")], 0.5),
    ([user("Say nothing."), assistant("No.", weight=0)], 50),
    ([SYSTEM, user("Colour?"), assistant("Dark red", weight=0.25)], 1),
    ([SYSTEM, user("Colour?"), assistant("Dark green", weight=0.5), user("Why?"), assistant("So.", weight=2)], 4),
    ([user("Off."), assistant("Never trained.", weight=7)], 0),
    ([user("q"), assistant("One", weight=0), user("r"), assistant("A cut answer, " * 5, weight=0.1)], 2),
    ([user("One turn?"), assistant("Yes, only the one.")], 1),
]
PADDED = "model.data.packed_sequence=false"
UNSHARED = "model.data.share_prefixes=false"
SHARED = "model.data.share_prefixes=true"
LAYOUTS = {
    "groups of four": (1, "micro_batch_mean", ["model.micro_batch_size=4"]),
    "DP2, one sample at a time": (2, "per_sample", ["model.micro_batch_size=1", UNSHARED]),
    "TP2 SP": (2, "per_token", [TP2, SP, UNSHARED]),
    "PP2 interleaved": (2, "per_sample", [PP2, INTERLEAVED]),
    "CP2 padded": (2, "per_sample", [CP2, PADDED, UNSHARED]),
    "CP2 shared prefixes": (2, "per_token", [CP2, SHARED]),
}
WEIGHTS = [2, 30, 0.5, 1, 3, 0.125, 5]


def step_of(recipe, *overrides):
    return take_steps(recipe, *overrides)[0]


def answers(model, messages):
    """Yield the weight and the token losses of each trained answer, after the prompt that it is served with."""
    render = byte_tokenizer().backend.apply_chat_template
    for index, turn in enumerate(messages):
        if turn["role"] == "assistant" and turn.get("weight") != 0:
            prompt = render(messages[:index], chat_template=FORGETFUL, add_generation_prompt=True)["input_ids"]
            ids = torch.tensor(render(messages[: index + 1], chat_template=FORGETFUL)["input_ids"][:MAX_LENGTH])
            losses = cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            yield turn.get("weight", 1), losses[len(prompt) - 1 :]


def chat_loss(model, reduction):
    total = divisor = 0
    size = {"per_sample": 1, "micro_batch_mean": 4, "per_token": len(CHATS)}[reduction]
    for start in range(0, len(CHATS), size):
        group = [(messages, weight) for messages, weight in CHATS[start : start + size] if weight]
        turns = [(weight * own, losses) for messages, weight in group for own, losses in answers(model, messages)]
        tokens = sum(len(losses) for _, losses in turns)
        for weight, losses in turns:
            total, divisor = total + weight * losses.sum() / tokens, divisor + weight * len(losses) / tokens
    return total / divisor


@pytest.fixture(scope="module")
def chat_job(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    (folder / "chat.jinja").write_text(FORGETFUL)

    def overrides(scale=1):
        rows = [
            {
                "messages": [each | {"weight": scale * each.get("weight", 1)} for each in messages],
                "weight": scale * weight,
            }
            for messages, weight in CHATS
        ]
        path = write_jsonl(folder / f"{scale}.jsonl", rows)
        settings = [f"model.data.chat_template={folder}/chat.jinja", f"model.data.train_ds.max_seq_length={MAX_LENGTH}"]
        return ["gpt_sft", f"model.restore_from_path={llama}", *on_rows(path), *settings]

    return overrides


@pytest.fixture(scope="module")
def expected(llama):
    @cache
    def of(reduction):
        model = reference.load(llama)
        return reference.Expected.of(chat_loss(model, reduction), model, llama)

    return of


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weighted_chats_equal_transformers_at_each_layout(chat_job, expected, on_ranks, layout):
    ranks, reduction, settings = LAYOUTS[layout]
    expected(reduction).check(on_ranks(ranks, step_of, *chat_job(), f"model.loss.reduction={reduction}", *settings)[0])


@only_on_cpu
def test_weights_reach_a_gpu_without_a_wait(chat_job, expected):
    outcome = second_step(*chat_job())
    outcome.check_clean()
    expected("per_sample").check(outcome.step)


def test_only_the_ratios_of_weights_matter(chat_job, expected):
    expected("per_sample").check(step_of(*chat_job(3e306), "model.micro_batch_size=7", SHARED))


@pytest.mark.parametrize(("reduction", "batch_size", "scale"), [("per_sample", 1, 1e-300), ("per_token", 3, 3e306)])
def test_validation_weights_the_whole_set_but_not_its_tokens(llama, chat_job, expected, reduction, batch_size, scale):
    metrics = validate(*chat_job(scale), f"model.loss.reduction={reduction}", f"model.global_batch_size={batch_size}")
    model = reference.load(llama)
    losses = torch.cat([each for messages, weight in CHATS if weight for _, each in answers(model, messages)])
    assert metrics["val_loss"] == pytest.approx(expected(reduction).loss, reference.TOLERANCE)
    assert metrics["val_token_loss"] == pytest.approx(losses.mean().item(), reference.TOLERANCE)
    assert (metrics["val_samples"], metrics["val_masked_samples"], metrics["val_tokens"]) == (5, 2, len(losses))


@pytest.mark.parametrize(
    ("form", "ranks", "settings"),
    [
        ("aux_loss", 2, ["model.expert_model_parallel_size=2", "model.micro_batch_size=3", SHARED]),
        ("seq_aux_loss", 2, [CP2, PADDED, UNSHARED]),
    ],
)
def test_a_weight_repeats_a_record_in_the_routers_losses_too(tmp_path, on_ranks, form, ranks, settings):
    times = [1, 3, 2, 0, 1, 4, 1, 2, 1, 1]
    rows = [row | {"weight": weight / 4} for row, weight in zip(BRANCHING_ROWS, times, strict=True)]
    repeated = [row for row, weight in zip(BRANCHING_ROWS, times, strict=True) for _ in range(weight)]
    source = balancing.save_model(tmp_path / "model")
    job = [f"model.restore_from_path={source}", *on_rows(write_jsonl(tmp_path / "rows.jsonl", rows), len(rows))]
    job += [f"model.moe_aux_loss_coeff={balancing.COEFF}", f"model.moe_z_loss_coeff={balancing.Z_COEFF}"]
    step = on_ranks(ranks, step_of, "gpt_sft", *job, f"model.moe_router_load_balancing_type={form}", *settings)[0]
    balancing.expected_step(source, repeated, per_sample=form == "seq_aux_loss")[0].check(step)


def weighted_mean(losses):
    """Average the losses of the seven samples, in which None stands for a masked one."""
    valid = [(weight, loss) for weight, loss in zip(WEIGHTS, losses, strict=True) if loss is not None]
    assert len(valid) < len(WEIGHTS)
    return sum(weight * loss for weight, loss in valid) / sum(weight for weight, _ in valid)


def pair_losses(task, model):
    for row in task.rows:
        sides = [task.reward(model, row["prompt"], row[side]) for side in ("chosen", "rejected") if row[side]]
        yield -logsigmoid(sides[0] - sides[1]) if len(sides) == 2 else None


def kto_losses(task, model):
    kl = task.loss(model)[1]["kl"]
    for row in task.rows:
        gain = 0.1 * (task.log_ratio(model, row["prompt"], row["completion"]) - kl)
        loss = 1 - gain.sigmoid() if row["label"] else 1.5 * gain.sigmoid()
        yield loss if row["completion"] else None


def clipped_losses(task, model):
    for row in task.rows:
        ratios = (log_probs(model, row["prompt"], row["completion"]) - torch.tensor(row["old_log_probs"])).exp()
        losses = -torch.minimum(ratios * row["advantage"], ratios.clamp(0.8, 1.2) * row["advantage"])
        yield losses.mean() if len(losses) else None


def token_means(task, model):
    return (each.mean() if len(each) else None for each in task.losses(model, "train")[0])


@pytest.mark.parametrize(
    ("kind", "losses"),
    [
        (Preferences, pair_losses),
        (Rewards, pair_losses),
        (Labels, kto_losses),
        (Rollouts, clipped_losses),
        (T5, token_means),
    ],
)
def test_a_records_weight_scales_its_loss_in_each_recipe(tmp_path, kind, losses):
    task = kind(tmp_path / "task")
    path = task.folder / "rows.jsonl"
    rows = zip(path.read_text().splitlines(), WEIGHTS, strict=True)
    write_jsonl(path, [json.loads(line) | {"sample_weight": weight} for line, weight in rows])
    model = task.load()
    expected = reference.Expected.of(weighted_mean(losses(task, model)), model, task.source, task.recipe)
    expected.check(step_of(task.recipe, *task.overrides))


def test_neva_weights_records_and_turns(tmp_path):
    task = Neva(tmp_path / "task")
    path = task.folder / "chats.json"
    rows = [row | {"weight": weight} for row, weight in zip(json.loads(path.read_text()), WEIGHTS, strict=True)]
    rows[4]["conversations"][3]["weight"] = 6  # The answer after both images.
    path.write_text(json.dumps(rows))
    model = task.load()
    total = divisor = 0
    for number, losses in enumerate(task.losses(model, "train")[0]):
        weights = WEIGHTS[number] * torch.ones_like(losses) / len(losses)
        if number == 4:
            weights[len("Both.") + 1 :] *= 6
        total, divisor = total + (weights * losses).sum(), divisor + weights.sum()
    expected = reference.Expected.of(total / divisor, model, task.source, task.recipe)
    expected.check(step_of(task.recipe, *task.overrides))
