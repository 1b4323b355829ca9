"""A model can be written into any empty folder and moved afterwards, and writing it destroys nothing."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

from isotron import IsotronError
from isotron.commands.main import main
from isotron.convert import folders
from isotron.data.corpus.indexed import IndexedCorpus
from isotron.models import MegatronGPTModel
from isotron.models.stored import restore_any
from tests.convert.encoders import save_encoder
from tests.convert.test_export import load_whole
from tests.convert.test_peft import IDS, our_logits, save_ours, their_logits
from tests.support import reference
from tests.support.runs import bare_model

PREPROCESS = ["preprocess", "--tokenizer-library", "byte-level", "--input", "text.txt", "--output-prefix"]


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def random_model(recipe="gpt_sft", std=0.07):
    model = bare_model(recipe).eval()
    reference.randomised(model._runtime.engine.chunks, std=std)
    return model


def make_volume(monkeypatch, kind):
    """Make an empty folder that behaves as `kind` says, and give the name to write to."""
    volume = Path("parent/volume").absolute()
    (volume / "lost+found").mkdir(parents=True)

    def refusal(name, paths):
        inside = [volume in path.parents for path in paths]
        if kind == "read-only parent" and any(path.parent == volume.parent and path != volume for path in paths):
            return errno.EROFS
        if kind == "bucket" and name == "link":
            return errno.EPERM
        if kind in ("mount point", "bucket") and name != "mkdir":
            return errno.EBUSY if volume in paths else errno.EXDEV if len(set(inside)) > 1 else None
        return None

    def guarded(name, original):
        def call(*arguments, **options):
            paths = [Path(each).absolute() for each in arguments if isinstance(each, str | Path)]
            if code := refusal(name, paths):
                raise OSError(code, os.strerror(code))
            return original(*arguments, **options)

        return call

    for name in ("rename", "replace", "link", "rmdir", "mkdir"):
        monkeypatch.setattr(os, name, guarded(name, getattr(os, name)))
    if kind == "working directory":
        monkeypatch.chdir(volume)
        return Path()
    if kind == "symlink":
        Path("link").symlink_to(volume)
        return Path("link")
    return volume


KINDS = ["mount point", "bucket", "read-only parent", "working directory", "symlink"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A saved model and adapters for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("stored"))
        random_model().save_to("base")
        adapters = save_ours("gpt_sft", f"model.restore_from_path={folder / 'base'}")
    return folder, adapters


@pytest.mark.parametrize("kind", KINDS)
def test_export_save_to_and_preprocess_write_into_an_empty_volume(kind, stored, monkeypatch):
    folder, adapters = stored
    volume = make_volume(monkeypatch, kind)
    inode = volume.stat().st_ino
    for export_format in ("huggingface", "peft", "isotron"):
        for path in set(volume.iterdir()) - {volume / "lost+found"}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        main(["export", str(folder / "ours"), str(volume), "--format", export_format])
        reference.assert_close(restore_any(str(volume))(IDS), adapters(IDS))
        assert volume.stat().st_ino == inode
    (volume / "text.txt").write_text("Mine.")
    other = random_model(std=0.05)
    other.save_to(volume)
    assert torch.equal(restore_any(str(volume))(IDS), other(IDS))
    main([*PREPROCESS[:-2], str(volume / "text.txt"), "--output-prefix", str(volume / "c")])
    assert IndexedCorpus(str(volume / "c_text_document"), "").num_tokens == 5
    assert (volume / "lost+found").is_dir()
    assert not list(volume.glob(".*"))


def test_adapters_that_are_saved_into_an_empty_folder_move_with_their_base(stored):
    shutil.copytree(stored[0] / "base", "here/base")
    Path("here/adapters").mkdir()
    model = save_ours("gpt_sft", "model.restore_from_path=here/base")
    model.save_to("here/adapters")
    Path("here").rename("there")
    reference.assert_close(restore_any("there/adapters")(IDS), model(IDS))


@pytest.mark.parametrize("has_model", [False, True])
def test_a_kill_at_any_step_of_filling_a_folder_leaves_a_whole_model_or_none(has_model, monkeypatch):
    """The folder is copied as it is before each change, which is what a kill at that instant would leave."""
    volume = make_volume(monkeypatch, "mount point")
    old = {"model_config.yaml": b"old", "model_weights.safetensors": b"old", "vocab.txt": b"old", "notes": b"mine"}
    old = old if has_model else {}
    new = {"model_config.yaml": b"new", "model_weights-1-of-1.safetensors": b"new", "tokenizer.json": b"new"}
    expected = new | ({"notes": b"mine"} if has_model else {})
    for name, content in old.items():
        (volume / name).write_bytes(content)
    instants = []

    def watched(original):
        return lambda *arguments, **options: (instants.append(files_of(volume)), original(*arguments, **options))[1]

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "link", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        with folders.model_folder(volume, replaces=has_model) as draft:
            for name, content in new.items():
                (draft / name).write_bytes(content)
    assert files_of(volume) == expected

    outcomes = []
    for number, files in enumerate(instants):
        left = Path(f"killed-{number}")
        for name, content in files.items():
            (left / name).parent.mkdir(parents=True, exist_ok=True)
            (left / name).write_bytes(content)
        visible = {name: content for name, content in files.items() if name[0] != "."}
        if "model_config.yaml" in visible:
            assert visible in (old, expected)
        elif visible:
            assert files_of(left / folders.WHOLE_COPY) == new
            with pytest.raises(IsotronError, match=r"not written to the end\. The whole model is"):
                restore_any(str(left))
        folders.finish_interrupted(left)
        outcomes.append({name: content for name, content in files_of(left).items() if name[0] != "."})
        assert outcomes[-1] or folders.is_free(left)
    assert [files for files, _ in itertools.groupby(outcomes)] == [old, expected]


def test_a_failure_keeps_what_was_there(stored, monkeypatch):
    with pytest.raises(IsotronError, match="out exists, so it is left alone"), folders.model_folder(Path("out")):
        shutil.copytree(stored[0] / "base", "out")
    before, model = files_of("out"), random_model(std=0.05)

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "replace", fail)
    with pytest.raises(IsotronError, match=r"Cannot write .*out: Input/output error"):
        model.save_to("out")
    assert files_of("out") == before == files_of(stored[0] / "base")
    assert [path.name for path in Path().iterdir()] == ["out"]


def test_nothing_is_written_onto_a_source_or_a_base(stored, llama):
    shutil.copytree(stored[0], "both")
    shutil.copytree(llama, "both/llama")
    Path("link").symlink_to("both/base")
    before, merged = files_of("both"), MegatronGPTModel.restore_from("both/ours")
    for output, export_format in itertools.product(("both/ours", "link"), ("huggingface", "peft", "isotron")):
        with pytest.raises(SystemExit, match="exists, so it is left alone"):
            main(["export", "both/ours", output, "--format", export_format])
    with pytest.raises(IsotronError, match="link is the base of both/ours, so it is left alone"):
        merged.save_to("link")
    with pytest.raises(IsotronError, match="is not a saved model, so it is left alone"):
        merged.save_to("both/llama")
    assert files_of("both") == before


def test_preprocess_keeps_a_different_corpus_that_had_the_prefix(capsys):
    for text in ("First.", "First.", "Other.", "And a third."):
        Path("text.txt").write_text(text)
        main([*PREPROCESS, "c"])
    assert capsys.readouterr().out.count("A different corpus had that name. It is now c_text_document_old") == 2
    corpora = [IndexedCorpus(f"c_text_document{ending}", "") for ending in ("_old1", "_old2", "")]
    assert [each.num_tokens for each in corpora] == [6, 6, 12]
    assert corpora[0].tokens.tolist() != corpora[1].tokens.tolist()
    assert len(list(Path().glob("*.tokens.json"))) == 3


def move_away(monkeypatch, name):
    """Move an export, delete all else, and go to another working directory."""
    moved = shutil.move(name, Path.cwd().parent / f"{Path.cwd().name}-moved")
    for path in Path().iterdir():
        shutil.rmtree(path)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    return str(moved)


@pytest.mark.parametrize("recipe", ["gpt_sft", "gpt_reward", "neva_sft", "bert_embed"])
def test_an_export_has_no_path_of_this_machine_and_opens_after_a_move(recipe, llama, tmp_path, monkeypatch):
    start = {"gpt_sft": llama, "gpt_reward": llama}.get(recipe)
    if recipe == "bert_embed":
        save_encoder("bert", "Model")
        start = Path("model").absolute()
    model = bare_model(recipe, *([f"model.restore_from_path={start}"] if start else [])).eval()
    model.save_to("saved")
    main(["export", str(Path("saved").absolute()), "out"])
    assert not [name for name, content in files_of("out").items() if bytes(tmp_path.parent) in content]
    moved = move_away(monkeypatch, "out")
    theirs, ours = load_whole(moved), restore_any(moved)
    assert transformers.AutoTokenizer.from_pretrained(moved).tokenize("a b") == model.tokenizer.backend.tokenize("a b")
    if recipe == "bert_embed":
        reference.assert_close(SentenceTransformer(moved).encode(["a b"], convert_to_tensor=True), ours.embed(["a b"]))
    elif recipe == "gpt_reward":
        reference.assert_close(model(IDS[:1])[:, -1:], theirs.double()(IDS[:1]).logits)
    else:
        reference.assert_close(ours(IDS), theirs.double()(IDS).logits)
    if recipe == "neva_sft":  # It has GPT-2's layers and a linear projector.
        prompt = [{"prompt": "<image>\nWhat?", "image": Image.linear_gradient("L").convert("RGB")}]
        before, after = (each.generate(prompt, {"max_length": 1, "all_probs": True})[0] for each in (model, ours))
        logits = [each["full_logprob"][0][-1][:258].log_softmax(0) for each in (before, after)]
        reference.assert_close(*logits)
        weights = load_file(f"{moved}/model.safetensors")
        weights["multi_modal_projector.linear_2.bias"] += 1
        save_file(weights, f"{moved}/model.safetensors")
        with pytest.raises(IsotronError, match="unless linear_2 is the identity"):
            restore_any(moved)


@pytest.mark.parametrize(
    ("recipe", "auto_class"),
    [("gpt_sft", transformers.AutoModelForCausalLM), ("t5_sft", transformers.AutoModelForSeq2SeqLM)],
)
def test_adapters_with_their_base_inside_open_after_a_move(recipe, auto_class, monkeypatch):
    monkeypatch.setattr("isotron.convert.tensors.SHARD_BYTES", 500_000)
    random_model(recipe).save_to("saved")
    expected = our_logits(save_ours(recipe, "model.restore_from_path=saved"))
    main(["export", "ours", "out", "--format", "peft"])
    assert Path("out/base/model.safetensors.index.json").exists()
    moved = move_away(monkeypatch, "out")
    random_model(recipe, std=0.05).save_to("other")
    main(["export", "other", "../out/base"])  # Another base is now in the old place.

    reference.assert_close(our_logits(restore_any(moved)), expected)
    reference.assert_close(expected, their_logits(auto_class.from_pretrained(moved)))
    theirs = peft.PeftModel.from_pretrained(auto_class.from_pretrained(f"{moved}/base"), moved)
    reference.assert_close(expected, their_logits(theirs))
