"""`isotron train --config-name neva_sft` with LoRA, under NeMo's name for it."""

import sys

from isotron.commands.main import main

if __name__ == "__main__":
    main(["train", "model.peft.peft_scheme=lora", *sys.argv[1:]], default_recipe="neva_sft", nemo_config="neva_peft")
