"""A program that uses only the public interface, and notes down all that it meets there.

To record a release: with that release installed, run this file with the path of a new fixture.
"""

import inspect
import json
import sys
from pathlib import Path

from lightning.pytorch import LightningModule
from omegaconf import OmegaConf

import isotron
import isotron.losses
import isotron.models

RECIPES = [
    *("gpt_sft", "gpt_pretrain", "gpt_dpo", "gpt_kto", "gpt_reward"),
    *("bert_pretrain", "t5_pretrain", "t5_sft", "neva_pretrain", "neva_sft"),
]
MODELS = {"gpt": "MegatronGPTModel", "bert": "MegatronBertModel", "t5": "MegatronT5Model", "neva": "MegatronNevaModel"}
ONE_STEP = [
    *("trainer.max_steps=1", "trainer.limit_val_batches=1", "model.global_batch_size=4"),
    *("trainer.precision=32", "trainer.accelerator=cpu", "trainer.enable_progress_bar=false"),
]
WITH_DROPOUT = ["gpt_pretrain", "bert_pretrain", "t5_pretrain"]


def public_names():
    """The parameters of every public function, class and method. Other attributes have none."""
    inherited = set(dir(LightningModule)) - {"forward"}
    found = {}
    for module in (isotron, isotron.models, isotron.losses):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(value)
            if inspect.isclass(value) and not issubclass(value, Exception):
                for member in set(dir(value)) - inherited:
                    if not member.startswith("_"):
                        found[f"{module.__name__}.{name}.{member}"] = _parameters(getattr(value, member))
    return found


def run_one_step(recipe, *overrides):
    """In the folder that the run chooses for itself, under the current one."""
    cfg = isotron.load_recipe(recipe, [*ONE_STEP, *overrides])
    trainer = isotron.build_trainer(cfg)
    trainer.fit(getattr(isotron.models, MODELS[recipe.partition("_")[0]])(cfg.model, trainer))
    (folder,) = Path(cfg.exp_manager.exp_dir or "isotron_experiments").glob(f"{recipe}-*")
    (manifest,) = folder.glob("checkpoints/*/checkpoint.json")
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    metrics = {name: value for row in rows for name, value in row.items()}
    return {
        "identity": json.loads(manifest.read_text())["identity"],
        "keys": " ".join(_keys(OmegaConf.to_container(cfg))),
        "metrics": " ".join(sorted(metrics)),
        "values": {name: metrics[name] for name in ("reduced_train_loss", "grad_norm", "val_samples", "val_tokens")},
    }


def values_without_dropout(recipe, *overrides):
    """Which values dropout takes is no part of the interface."""
    keys = ["exp_manager.exp_dir=without_dropout", "model.hidden_dropout=0", "model.attention_dropout=0"]
    return run_one_step(recipe, *overrides, *keys)["values"]


def _parameters(value):
    if not (inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value)):
        return []
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    parameters = inspect.signature(value).parameters.values()
    written = [str(each.replace(annotation=each.empty)) for each in parameters]
    return [
        f"keyword {text}" if each.kind is each.KEYWORD_ONLY else text
        for each, text in zip(parameters, written, strict=True)
    ]


def _keys(values, prefix=""):
    for name, value in values.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{name}.")


if __name__ == "__main__":
    record = {"names": public_names(), "runs": {recipe: run_one_step(recipe) for recipe in RECIPES}}
    record["without dropout"] = {recipe: values_without_dropout(recipe) for recipe in WITH_DROPOUT}
    Path(sys.argv[1]).write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
