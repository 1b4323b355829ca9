"""A huge record or picture gets its result, or a refusal that names its row and the limit, in bounded memory."""

import numpy as np
import pytest
import transformers
from PIL import Image

from isotron import IsotronError
from isotron.configs.vision import VisionArchitecture
from isotron.data.vision.images import ImagePreprocessor
from tests.support.processes import run_python
from tests.support.runs import write_jsonl
from tests.support.shown import assistant, dataset_of, user

MEASURED = """
import resource, sys
from isotron.commands.main import main
from tests.support.runs import bare_model

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

def pictures(name, *overrides):
    model = bare_model("neva_sft", f"model.data.data_path={name}", "model.data.validation_fraction=0", *overrides)
    return [load().shape for load in model._spec.load_split("train").datasets[0].sample(0, 0).images]

bare_model("neva_sft")._spec.load_split("train").datasets[0].sample(0, 0).images[0]()
before = peak()
main(["check-data", "-cn", "gpt_sft", "model.data.train_ds.file_names=words.jsonl", "model.data.chat=true"])
print(pictures("thin.jsonl", "model.data.image_aspect_ratio=pad"), pictures("photos.jsonl"))
try:
    pictures("huge.jsonl")
except Exception as error:
    print(error)
print(peak() - before)
"""


def test_within_half_a_gibibyte():
    word = "x" * 16_000_000
    write_jsonl("words.jsonl", [{"input": word, "output": "y"}, {"messages": [user("a"), assistant(word)]}])
    Image.new("RGB", (60000, 2)).save("thin.png")
    Image.new("1", (13000, 13000)).save("huge.png")
    Image.new("L", (9000, 9000)).save("photo.jpg")
    for name, images in {"thin": ["thin.png"], "huge": ["huge.png"] * 8, "photos": ["photo.jpg"] * 2}.items():
        write_jsonl(f"{name}.jsonl", [{"messages": [user("a"), assistant("b")], "images": images}])
    result = run_python("-c", MEASURED)
    assert "2,048 tokens" in result.stdout, result.stderr
    assert "[(3, 32, 32)] [(3, 32, 32), (3, 32, 32)]" in result.stdout
    assert "huge.jsonl:1: the image huge.png has more than 67,108,864 pixels, which is the limit." in result.stdout
    assert int(result.stdout.splitlines()[-1]) < 2**29


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_text_keeps_the_tokens_that_a_long_one_would(side):
    records = [{"input": "Start" + "." * length + "end", "output": "y"} for length in (5000, 2**20)]
    dataset = dataset_of(
        records, f"model.data.train_ds.truncation_method={side}", "model.data.train_ds.truncation_field=auto"
    )
    assert dataset.table[0].ids[0].tolist() == dataset.table[1].ids[0].tolist()
    assert len(dataset.scan_report.truncated) == 2


def test_a_huge_text_of_few_tokens_is_refused():
    transformers.BertTokenizer({"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "y": 3}).save_pretrained("words")
    with pytest.raises(IsotronError, match=r"rows.jsonl:1: it has a text of more than 524,288 characters"):
        dataset_of([{"input": "x" * 2**20 + " y", "output": "y"}], "model.tokenizer.type=words")


@pytest.mark.parametrize("center_crop", [False, True])
@pytest.mark.parametrize("size", [(40, 20), (33, 97), (500, 31)])
def test_pixels_are_those_of_transformers(size, center_crop):
    pixels = ImagePreprocessor(VisionArchitecture(center_crop=center_crop), "square")
    image = Image.effect_noise(size, 80).convert("RGB")
    assert np.array_equal(pixels(image), pixels.processor(image, return_tensors="np")["pixel_values"][0])


def test_a_thin_picture_is_cropped_before_it_is_enlarged():
    image = Image.new("RGB", (600_000, 1))
    image.paste("white", (299_990, 0, 300_010, 1))
    pixels = ImagePreprocessor(VisionArchitecture(center_crop=True), "square")
    assert np.array_equal(pixels(image), pixels(Image.new("RGB", (1, 1), "white")))
