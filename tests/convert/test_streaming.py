"""Weights pass through a process a block at a time, and a rank reads only its own slice, once."""

import gc
import json
from collections import Counter
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from isotron import IsotronError
from isotron.commands.main import main
from isotron.convert import lazy, tensors
from isotron.convert.checkpoint import chunks
from isotron.convert.lazy import LazyTensor, shape_of
from isotron.models import MegatronGPTModel
from isotron.nn.initial_weights import WeightInit
from isotron.parallel.shards import Shard
from tests.support import reference
from tests.support.ranks import DISTRIBUTED, PP2, TP2, run_cases
from tests.support.runs import train
from tests.support.tasks import TASKS

BLOCK = 300
IDS = torch.arange(9)[None]


@pytest.fixture
def _small_blocks_and_shards(monkeypatch):
    monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", BLOCK)
    monkeypatch.setattr(tensors, "SHARD_BYTES", 50_000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.usefixtures("_small_blocks_and_shards")
def test_a_file_has_the_bytes_that_safetensors_writes(dtype):
    values = {"b.10": torch.randn(40, 30).t(), "b.9": torch.randn(7), "a": torch.randn(2, 3, 4, 5)}
    values["experts"] = torch.randn(3, 25, 30)
    tensors.write_tensors({name: LazyTensor.of(each).to(dtype) for name, each in values.items()}, Path("ours"))
    save_file({name: each.to(dtype).contiguous() for name, each in values.items()}, "theirs", {"format": "pt"})
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()


@pytest.mark.usefixtures("_small_blocks_and_shards")
def test_a_block_of_experts_is_smaller_than_one_of_them():
    sizes = [shape_of(box).numel() for box in LazyTensor.filled([3, 25, 30], 0).blocks()]
    assert (max(sizes), sum(sizes)) == (BLOCK, 3 * 25 * 30)


@pytest.mark.parametrize("shape", [(3, 5), (61, 5), (100, 37), (3, 1000), (4, 3, 9, 9)])
@pytest.mark.usefixtures("_small_blocks_and_shards")
def test_a_weight_drawn_in_blocks_is_the_one_that_a_single_draw_gives(shape):
    generator = torch.Generator().manual_seed(1234)
    expected = torch.randn(shape, generator=generator) * 0.02
    drawn = WeightInit(torch.Size(shape), 1234, 0.02, 1).normal(0.02)
    for box in [*drawn.blocks(), *list(drawn.blocks())[::-2]]:
        assert torch.equal(drawn.read(box), expected[box])


@pytest.mark.parametrize("rows", [100, 200], ids=["a tensor rank's half", "all of it"])
def test_a_random_weight_does_not_keep_the_rows_that_were_read(rows):
    def bytes_of_tensors():
        gc.collect()
        return sum(each.untyped_storage().nbytes() for each in gc.get_objects() if type(each) is torch.Tensor)

    drawn = WeightInit(torch.Size([200, 50]), 1234, 0.02, 1).normal(0.02)
    before = bytes_of_tensors()
    drawn.read((slice(0, rows), slice(0, 50)))
    assert bytes_of_tensors() - before <= 2 * 50 * 4


@given(
    st.sampled_from([(0, 1), (0, 2), (1, 1), (None, 1)]), st.integers(0, 2), st.lists(st.integers(0, 24), max_size=3)
)
def test_flat_ranges_of_a_shard_are_their_places_in_the_whole(split, rank, cuts):
    dim, parts = split
    whole = torch.arange(72.0 if dim is not None else 24.0).view({0: (12, 2, 3), 1: (4, 6, 3), None: (4, 2, 3)}[dim])
    local = whole if dim is None else torch.cat(whole.chunk(3 * parts, dim)[rank::3], dim)
    group = SimpleNamespace(rank=lambda: rank, size=lambda: 3)
    shard = Shard("w", torch.nn.Parameter(local), whole.shape, group, dim, parts, False, False)
    borders = [0, *sorted(cuts), 24]
    flat = torch.full([24], -1.0)
    for start, stop in pairwise(borders):
        shard.read_into(flat[start:stop], start, LazyTensor.of(whole))
    assert torch.equal(flat, local.flatten())


@pytest.mark.parametrize("name", ["gpt", "bert", "t5", "neva"])
def test_a_sharded_model_and_its_export_equal_those_in_one_file(name, tmp_path, monkeypatch):
    task = TASKS[name](tmp_path / "task")
    main(["export", str(task.source), "whole"])
    monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", BLOCK)
    monkeypatch.setattr(tensors, "SHARD_BYTES", 50_000)
    sizes, read = [], tensors._read
    monkeypatch.setattr(tensors, "_read", lambda *args: sizes.append(shape_of(args[-1]).numel()) or read(*args))
    monkeypatch.setattr("isotron.engine.step.Engine.__init__", lambda *args: pytest.fail("A network was built."))
    main(["export", str(task.source), "saved", "--format", "isotron"])
    main(["export", "saved", "sharded"])
    assert max(sizes) <= max(BLOCK, 3 * 16 * 16)  # A row of the vision tower's convolution is not cut.
    files = set(json.loads(Path("sharded/model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(files) > 1
    ours, theirs = (reference.load(folder, task.model_class).state_dict() for folder in ("sharded", "whole"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-7)  # The mean of LLaVA's embeddings is summed in blocks.


def test_saving_over_a_sharded_model_leaves_none_of_its_shards(llama, monkeypatch):
    model = MegatronGPTModel.restore_from(llama)
    with monkeypatch.context() as small:
        small.setattr(tensors, "SHARD_BYTES", 50_000)
        model.save_to("saved")
    assert torch.equal(MegatronGPTModel.restore_from("saved")(IDS), model(IDS))
    model.save_to("saved")
    assert [path.name for path in Path("saved").glob("model_weights*")] == ["model_weights.safetensors"]


def test_restoring_in_half_precision_never_builds_fp32(llama, capsys):
    model = MegatronGPTModel.restore_from(llama, dtype="bfloat16")
    expected = MegatronGPTModel.restore_from(llama).to(torch.bfloat16)
    assert model.dtype == torch.bfloat16
    assert model._runtime.engine._checked_for[1] == torch.bfloat16
    assert torch.equal(model(IDS), expected(IDS))
    main(["generate", str(llama), "Hi", "--dtype", "bfloat16", "--json"])
    assert json.loads(capsys.readouterr().out)["completion"] == model.generate(["Hi"])["completions"][0]
    with pytest.raises(IsotronError, match="dtype is 'int8', but should be"):
        MegatronGPTModel.restore_from(llama, dtype="int8")


def test_export_names_a_weight_that_does_not_fit_its_config(llama):
    main(["export", str(llama), "saved", "--format", "isotron"])
    config = Path("saved/model_config.yaml")
    config.write_text(config.read_text().replace("vocab_size: ", "vocab_size: 1"))
    with pytest.raises(SystemExit, match=r"word_embeddings.weight has shape"):
        main(["export", "saved", "exported"])


def numbers_read(base, folder, *overrides):
    """By a run of one step, and by its resumption for another."""
    counts = []
    for steps in (1, 2):
        count = Counter()

        def counted(kind, read, *arguments, count=count):
            count[kind] += shape_of(arguments[-1]).numel()
            return read(*arguments)

        with (
            patch.object(tensors, "_read", partial(counted, "base", tensors._read)),
            patch.object(chunks, "_read_chunk", partial(counted, "checkpoint", chunks._read_chunk)),
            patch.object(lazy, "BLOCK_ELEMENTS", BLOCK),
        ):
            settings = [f"model.restore_from_path={base}", f"trainer.max_steps={steps}", "trainer.limit_val_batches=0"]
            model = train("gpt_sft", folder, *settings, *overrides)
        counts.append(count)
    shards = model._runtime.engine.shards
    return counts, sum(view.numel() for shard in shards for _, view in shard.views(shard.parameter.view(-1)))


LAYOUTS = {"TP2 in bf16": [TP2, "trainer.precision=bf16"], "PP2": [PP2], "DP2": [DISTRIBUTED]}


@pytest.fixture(scope="module")
def on_two_ranks(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return root, run_cases(
        2, {name: partial(numbers_read, llama, root / name, *keys) for name, keys in LAYOUTS.items()}
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rank_reads_its_own_slice_once(on_two_ranks, layout):
    results = on_two_ranks[1][layout]
    for (fresh, resumed), own in results:
        assert fresh == {"base": own}
        assert list(resumed) == ["checkpoint"]
    # Each rank needs its weights, but under the distributed optimizer the two share the moments.
    moments = sum(resumed["checkpoint"] - own for (_, resumed), own in results)
    assert moments == sum(own for _, own in results) * (1 if layout == "DP2" else 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_torch_itself_reads_the_saved_weights_from_a_checkpoint(on_two_ranks, layout):
    assert on_two_ranks[1][layout]
    folder = on_two_ranks[0] / layout
    saved = load_file(folder / "model/model_weights.safetensors")
    loaded = {f"weight.{name}": torch.zeros_like(tensor) for name, tensor in saved.items()}
    dcp.load(loaded, checkpoint_id=folder / "checkpoints/step-00000002", no_dist=True)
    assert all(torch.equal(loaded[f"weight.{name}"], tensor) for name, tensor in saved.items())
    main(["export", str(folder / "checkpoints/step-00000002"), "from-checkpoint"])
    main(["export", str(folder / "model"), "from-model"])
    assert Path("from-checkpoint/model.safetensors").read_bytes() == Path("from-model/model.safetensors").read_bytes()
    assert transformers.AutoModelForCausalLM.from_pretrained("from-model")(IDS).logits.isfinite().all()


def test_a_half_precision_model_is_saved_though_its_source_is_ruined(llama):
    main(["export", str(llama), "source"])
    model = MegatronGPTModel.restore_from("source", dtype=torch.bfloat16)
    Path("source/model.safetensors").write_bytes(b"cut")
    model.save_to("saved")
    assert torch.equal(MegatronGPTModel.restore_from("saved", dtype=torch.bfloat16)(IDS), model(IDS))
