import pytest

from tests.support import reference
from tests.support.predicting import PETS, save_encoder
from tests.support.shown import TAGS


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("classifier"), id2label=PETS)


@pytest.fixture(scope="session")
def gpt(tmp_path_factory):
    folder = reference.save_tiny_model("gpt2", tmp_path_factory.mktemp("gpt"), n_layer=1, n_positions=64)
    (folder / "chat_template.jinja").write_text(TAGS)
    return folder
