"""`isotron train --config-name t5_sft`, under NeMo's name for it."""

import sys

from isotron.commands.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]], default_recipe="t5_sft", nemo_config="megatron_t5_finetuning_config")
