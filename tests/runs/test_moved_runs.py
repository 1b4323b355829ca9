"""A run is known by what it trains on, wherever that lies and however it is named, and can itself be moved."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf
from PIL import Image

import isotron
from isotron import IsotronError
from isotron.commands.main import main
from isotron.configs.job import parse_job
from isotron.data.corpus.indexed import write_corpus
from isotron.models import MegatronGPTModel
from isotron.runs import search
from isotron.runs.search import training_folder
from tests.support.resuming import KEEP_ALL, At, steps_kept
from tests.support.runs import QUIET, UNEVEN_ROWS, logged, train, write_jsonl

FIXTURES = Path(__file__).parents[1] / "fixtures"
LORA = "model.peft.peft_scheme=lora"


def save_base(folder, seed=1):
    MegatronGPTModel({"num_layers": 1, "seed": seed}).save_to(folder)


def keys(base="base", rows="rows.jsonl"):
    files = f"model.data.train_ds.file_names={rows}"
    return [f"model.restore_from_path='{base}'", files, "model.global_batch_size=2", "trainer.max_steps=1"]


def plain(*overrides, recipe="gpt_sft", root="runs", **options):
    """Train with the plain command, which names no folder. Return the names of all runs."""
    train(recipe, "null", f"exp_manager.exp_dir={root}", *overrides, **options)
    return sorted(folder.name for folder in Path(root).iterdir())


def from_own_config(folder, *overrides):
    main(["train", "--config-path", str(folder), "--config-name", "config", *overrides])


@pytest.fixture
def files():
    save_base("base")
    write_jsonl("rows.jsonl", UNEVEN_ROWS)


@pytest.mark.usefixtures("files")
def test_however_a_path_is_spelt_it_is_the_same_run(monkeypatch):
    (name,) = plain(*keys())
    here = Path.cwd()
    monkeypatch.setenv("HOME", str(here))
    Path("link").symlink_to("base")
    Path("sub").mkdir()

    def folder(*overrides):
        return training_folder(parse_job(isotron.load_recipe("gpt_sft", [*QUIET, *overrides]))).name

    for base, rows in [("base/", "[./rows.jsonl]"), ("~/base", here / "rows.jsonl"), ("link", "sub/../rows.jsonl")]:
        assert folder(*keys(base, rows), "exp_manager.exp_dir=runs") == name
    monkeypatch.chdir("sub")
    assert plain(*keys("../base/", "../rows.jsonl"), "trainer.max_steps=2", root="../runs", callbacks=[At(0)]) == [name]


@pytest.mark.usefixtures("files")
def test_moved_files_are_known_by_their_content_and_other_files_are_not():
    first = plain(*keys(), LORA)
    Path("base").rename("moved")
    with pytest.raises(IsotronError, match=r"base is no longer there.* new place in model\.restore_from_path"):
        plain(*keys(), LORA)
    Path("rows.jsonl").rename("renamed.jsonl")
    moved = [*keys("moved", "renamed.jsonl"), LORA, "trainer.max_steps=2"]
    assert plain(*moved, callbacks=[At(0)]) == first
    MegatronGPTModel.restore_from(Path("runs", *first, "model"))

    write_jsonl("renamed.jsonl", UNEVEN_ROWS[:4])
    with pytest.raises(IsotronError, match=r"(?s)renamed\.jsonl.*resume_on_changed_data=true"):
        plain(*moved)
    write_jsonl("renamed.jsonl", UNEVEN_ROWS)
    save_base("moved", seed=2)
    with pytest.raises(IsotronError, match=r"restore_from_path \(its weights\) was"):
        plain(*moved)

    # The first command's paths are free now, although the old run's folder is named after them.
    save_base("base", seed=3)
    write_jsonl("rows.jsonl", UNEVEN_ROWS)
    both = plain(*keys(), LORA)
    assert len(both) == 2
    assert plain(*keys("base/"), LORA, callbacks=[At(0)]) == both
    assert list(logged(Path("runs", *first), "lr")) == [1, 2]


def test_a_moved_corpus_and_moved_pictures_are_known_by_their_content():
    Path("a").mkdir()
    with write_corpus("a/corpus", 258) as writer:
        for document in np.random.RandomState(0).randint(0, 256, (20, 40)):
            writer.add([document.tolist()])
    Image.new("RGB", (20, 20), "red").save("a/red.bmp")
    turns = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Red"}]
    write_jsonl("a/chats.jsonl", [{"image": "red.bmp", "conversations": turns}])
    small = ["model.num_layers=1", "model.global_batch_size=1", "trainer.max_steps=1", "trainer.limit_val_batches=0"]

    def both(folder, prefix, **options):
        plain(*small, f"model.data.data_prefix={prefix}", recipe="gpt_pretrain", **options)
        data = [f"model.data.data_path={folder}/chats.jsonl", f"model.data.image_folder={folder}"]
        return plain(*small, *data, "model.data.validation_fraction=0", recipe="neva_sft", **options)

    first = both("a", "a/corpus")
    Path("a").rename("b")
    assert both("b", "[b/corpus]", callbacks=[At(0)]) == first


@pytest.mark.usefixtures("files")
def test_a_sweep_over_paths_resumes_its_jobs_and_parses_no_other_config(monkeypatch):
    write_jsonl("other.jsonl", UNEVEN_ROWS[:4])
    sweep = ["train", "-cn", "gpt_sft", "-m", *QUIET, "exp_manager.exp_dir=runs"]
    main([*sweep, *keys(rows="rows.jsonl,other.jsonl")])
    before = set(Path("runs").iterdir())
    Path("other.jsonl").rename("renamed.jsonl")
    main([*sweep, *keys(rows="renamed.jsonl,./rows.jsonl")])
    assert set(Path("runs").iterdir()) == before

    parsed = []
    monkeypatch.setattr(search, "stored_job", parsed.append)
    write_jsonl("third.jsonl", UNEVEN_ROWS[:3])
    assert len(plain(*keys(rows="third.jsonl"))) == 3
    assert not before & set(parsed)


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("place", ["exp_manager.explicit_log_dir=runs/one", "exp_manager.exp_dir=runs"])
def test_a_run_that_is_moved_alone_resumes_in_its_new_place(place, monkeypatch):
    train("gpt_sft", "null", *keys(), LORA, place)
    Path("far/away").mkdir(parents=True)
    moved = next(Path("runs").iterdir()).rename("far/away/renamed").resolve()
    from_own_config(moved, "trainer.max_steps=2")
    assert not list(Path("runs").iterdir())
    from_own_config(moved, "exp_manager.explicit_log_dir=runs/one", "trainer.max_steps=1")  # That is still obeyed.
    assert list(logged("runs/one", "lr")) == [1]

    monkeypatch.chdir("far")  # From here, none of its relative paths leads anywhere.
    cfg = isotron.load_recipe(moved / "config.yaml", ["trainer.max_steps=3"])
    trainer = isotron.build_trainer(cfg)
    trainer.fit(MegatronGPTModel(cfg.model, trainer))
    assert list(logged(moved, "lr")) == [1, 2, 3]
    assert list(Path().iterdir()) == [Path("away")]
    assert "run_folder" not in (moved / "config.yaml").read_text()


def test_an_edit_of_a_runs_own_config_counts_as_an_override_does(run, capsys):
    def edited(*changes):
        OmegaConf.save(OmegaConf.merge(OmegaConf.load(config), OmegaConf.from_dotlist(changes)), config)
        from_own_config("run")

    config = Path("run/config.yaml")
    run("run", "trainer.max_steps=4", KEEP_ALL)
    edited("trainer.max_steps=5", KEEP_ALL.replace("-1", "1"))
    assert steps_kept("run") == [2, 4, 5]
    assert "Changes to trainer.max_steps" in "".join(capsys.readouterr())
    edited("trainer.max_steps=6", "exp_manager.explicit_log_dir=other")
    assert (steps_kept("run")[-1], steps_kept("other")[-1]) == (5, 6)


def test_a_whole_tree_with_absolute_paths_is_moved(run):
    old = Path("old").resolve()
    run(old / "base", "trainer.max_steps=1")
    rows = shutil.copy("rows.jsonl", old)
    job = [*keys(old / "base/model", rows), f"model.data.validation_ds.file_names={rows}", LORA]
    train("gpt_sft", old / "adapters", *job)
    run(old / "base", "trainer.max_steps=2")
    old.rename("new")

    from_own_config("new/adapters", "trainer.max_steps=2")
    from_own_config("new/base", "trainer.max_steps=3")
    Path("new").rename("newer")
    from_own_config("newer/adapters", "trainer.max_steps=3")
    assert list(logged("newer/adapters", "lr")) == [1, 2, 3]
    assert max(logged("newer/base", "lr")) == 3
    assert not old.exists()
    main(["export", "newer/adapters/checkpoints/step-00000003", "merged", "--format", "isotron"])
    merged, adapted = (MegatronGPTModel.restore_from(path) for path in ("merged", "newer/adapters/model"))
    assert merged.score(UNEVEN_ROWS) == pytest.approx(adapted.score(UNEVEN_ROWS))


def test_the_error_says_how_to_name_a_bases_run_that_has_moved_and_gone_on(run):
    run("base", "trainer.max_steps=1")
    first = plain(*keys("base/model"), LORA)
    run("base", "trainer.max_steps=2")
    Path("base").rename("moved")
    model = shutil.copytree(Path("runs", *first, "model"), Path("adapters"))
    with pytest.raises(IsotronError, match=r"give its new place as base\.path in \S*adapters/model_config\.yaml"):
        MegatronGPTModel.restore_from(model)
    config = model / "model_config.yaml"
    config.write_text(config.read_text().replace("/base/model", "/moved/model", 1))
    MegatronGPTModel.restore_from(model)
    assert plain(*keys("moved/model"), LORA, "trainer.max_steps=2", callbacks=[At(0)]) == first


def test_a_released_run_is_found_by_its_content_and_can_be_moved():
    shutil.copytree(FIXTURES / "format-1-fusion", ".", dirs_exist_ok=True)
    (folder,) = Path("runs").iterdir()
    (file,) = parse_job(isotron.load_recipe(folder / "config.yaml")).model.data.train_ds.file_names
    moved = folder.rename("moved")
    renamed = Path(file).rename("renamed.jsonl")
    from_own_config(moved, f"model.data.train_ds.file_names={renamed}", "exp_manager.max_time_per_run=null")
    assert max(logged(moved, "lr")) == 5
    assert not Path("isotron_experiments").exists()
