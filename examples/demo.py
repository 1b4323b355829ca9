"""Fine-tunes a tiny GPT, then scores it at three micro-batch sizes with Isotron's loss and with NeMo's."""

import logging
import tempfile

import isotron
from isotron.commands.console import configure_console
from isotron.models import MegatronGPTModel


def open_run(folder, *overrides):
    cfg = isotron.load_recipe("gpt_sft", ["trainer.precision=32", f"exp_manager.exp_dir='{folder}'", *overrides])
    trainer = isotron.build_trainer(cfg)
    return trainer, MegatronGPTModel(cfg.model, trainer)


def validation_loss(folder, reduction, size):
    settings = [f"model.loss.reduction={reduction}", f"model.micro_batch_size={size}"]
    trainer, model = open_run(folder, f"model.restore_from_path='{folder}/tiny'", *settings)
    return trainer.validate(model, verbose=False)[0]["val_loss"]


if __name__ == "__main__":
    configure_console()
    with tempfile.TemporaryDirectory() as folder:
        trainer, model = open_run(folder, "model.optim.lr=3e-3")
        trainer.fit(model)
        model.save_to(f"{folder}/tiny")

        logging.getLogger("isotron").setLevel(logging.ERROR)
        print("\nValidation loss of one model on one set of samples:\n")
        print(f"{'micro_batch_size':>16}  {'Isotron':>10}  {'NeMo formula':>12}")
        for size in (1, 2, 8):
            ours, nemos = (validation_loss(folder, name, size) for name in ("per_sample", "micro_batch_mean"))
            print(f"{size:>16}  {ours:>10.5f}  {nemos:>12.5f}")
        print()
