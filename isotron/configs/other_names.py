"""The names that other trainers have for the commonest keys. They serve only as suggestions in errors."""

_OTHER_NAMES = {
    "model.restore_from_path": "model model_name model_path model_id model_name_or_path base_model pretrained_model",
    "model.data.train_ds.file_names": "data dataset datasets dataset_name data_path data_files train_file train_data",
    "model.data.validation_ds.file_names": "validation_file validation_data val_file val_data eval_file eval_dataset",
    "model.data.validation_fraction": "validation_split val_split val_size val_set_size test_size",
    "model.data.train_ds.max_seq_length": "max_length max_len max_seq_len sequence_len cutoff_len",
    "model.global_batch_size": "batch_size train_batch_size",
    "model.micro_batch_size": "per_device_train_batch_size per_device_batch_size",
    "model.optim.lr": "learning_rate",
    "trainer.max_epochs": "epochs num_epochs n_epochs num_train_epochs",
    "trainer.max_steps": "steps num_steps train_steps max_iters",
    "trainer.devices": "gpus num_gpus",
    "exp_manager.explicit_log_dir": "output_dir out_dir output out",
}


def key_meant_by(key: str) -> str | None:
    """Return Isotron's key for the last name in `key`, if that is another trainer's."""
    name = key.rpartition(".")[2]
    return next((own for own, others in _OTHER_NAMES.items() if name in others.split()), None)
