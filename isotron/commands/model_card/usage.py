"""Says what each kind of model is for, with a program that runs it in the library that it was exported for."""

from contextlib import suppress
from dataclasses import dataclass, replace

from isotron.configs.architecture import BertArchitecture
from isotron.convert.hf.export import Exported
from isotron.data.records.record import BadRecordError, Record
from isotron.data.text.template import PromptTemplate
from isotron.data.text.tokenizer import prompt_template_of
from isotron.runs.training_summary import CHAT, PAIR, PLAIN_TEXT

_PEFT_CLASSES = {
    **{name: name for name in ("ForCausalLM", "ForSeq2SeqLM", "ForSequenceClassification", "ForTokenClassification")},
    "": "ForFeatureExtraction",
    "ForImageTextToText": "",
}
"""The ending of peft's class for that of transformers' class. transformers itself loads the other adapters."""

_CHAT = """\
messages = [{{"role": "user", "content": "Hello!"}}{answer}]
inputs = tokenizer.apply_chat_template(messages, {options}return_dict=True, return_tensors="pt")"""
_GENERATE = """\
output = model.generate(**inputs, max_new_tokens=32)[0]
print(tokenizer.decode(output{answer}, skip_special_tokens=True))"""
_STOP_TOKENS = "model.generation_config = GenerationConfig.from_pretrained(path)  # peft loads the base's stop tokens."
_AFTER_THE_PROMPT = '[inputs["input_ids"].shape[1] :]'
_CLASSIFY = """\
inputs = tokenizer({texts}, truncation=True, return_tensors="pt")
scores = model(**inputs).logits[0]{activation}
print({{model.config.id2label[index]: score for index, score in enumerate(scores.tolist())}})"""
_TAG = """\
words = "Your words go here .".split()
inputs = tokenizer(words, is_split_into_words=True, truncation=True, return_tensors="pt")
tags = model(**inputs).logits[0].argmax(-1).tolist()
for index, word in enumerate(words):  # A word has the tag of its first token.
    print(word, model.config.id2label[tags[inputs.word_ids().index(index)]])"""
_FILL_MASK = """\
inputs = tokenizer(f"This is a {tokenizer.mask_token}.", return_tensors="pt")
logits = model(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id]
print(tokenizer.decode(logits.argmax(-1)))"""
_ENCODE = 'print(model(**tokenizer("Your text.", return_tensors="pt")).last_hidden_state.shape)'
_EMBED = """\
from sentence_transformers import SentenceTransformer

model = SentenceTransformer({path!r})  # This folder, or its name on the Hub.
queries = model.encode_query(["Your question."])
documents = model.encode_document(["One passage.", "Another passage."])
print(model.similarity(queries, documents))"""
_DESCRIBE_IMAGE = """\
image = Image.new("RGB", (224, 224))  # Your image.
messages = [{"role": "user", "content": "<image>\\nWhat is in the image?"}]
prompt = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
inputs = processor(images=image, text=prompt, return_tensors="pt")"""


@dataclass(frozen=True)
class Usage:
    description: str
    pipeline_tag: str
    model_class: str
    """The ending of the name of transformers' Auto class."""
    snippet: str
    library: str = "transformers"
    input_format: str | None = None


def usage_of(model: Exported, path: str, is_adapter: bool, input_format: str | None) -> Usage:
    """Describe the model that was exported to `path`. Users' text enters the program only as string literals."""
    if isinstance(model.architecture, BertArchitecture):
        usage = _encoder(model.architecture, path, input_format)
    elif model.kind == "neva":
        snippet = f"{_DESCRIBE_IMAGE}\n{_GENERATE.format(answer=_AFTER_THE_PROMPT).replace('tokenizer', 'processor')}"
        usage = Usage("This model answers questions about images.", "image-text-to-text", "ForImageTextToText", snippet)
    else:
        usage = _language_model(model, input_format)
    return (
        usage if usage.library != "transformers" else replace(usage, snippet=_program(usage, model, path, is_adapter))
    )


def _program(usage: Usage, model: Exported, path: str, is_adapter: bool) -> str:
    """Put the lines that load the model before those that use it. Without a tokenizer, it can only be loaded."""
    is_for_peft = is_adapter and usage.model_class in _PEFT_CLASSES
    loader = f"AutoPeftModel{_PEFT_CLASSES[usage.model_class]}" if is_for_peft else f"AutoModel{usage.model_class}"
    variable, reader = ("processor", "AutoProcessor") if model.kind == "neva" else ("tokenizer", "AutoTokenizer")
    can_read = model.own_tokenizer is not None and not (model.kind == "neva" and is_adapter)
    needs_stop_tokens = is_for_peft and usage.model_class == "ForCausalLM"
    names = [*[loader] * (not is_for_peft), *[reader] * can_read, *["GenerationConfig"] * needs_stop_tokens]
    lines = [
        f"from peft import {loader}" if is_for_peft else None,
        "from PIL import Image" if model.kind == "neva" and can_read else None,
        f"from transformers import {', '.join(names)}" if names else None,
        f"\npath = {path!r}  # This folder, or its name on the Hub.",
        f"model = {loader}.from_pretrained(path)",
        _STOP_TOKENS if needs_stop_tokens else None,
        f"{variable} = {reader}.from_pretrained(path)\n\n{usage.snippet}" if can_read else None,
    ]
    return "\n".join(filter(None, lines))


def _encoder(architecture: BertArchitecture, path: str, input_format: str | None) -> Usage:
    head = architecture.head
    if head is None and architecture.add_lm_head:
        return Usage("This model fills in masked words.", "fill-mask", "ForMaskedLM", _FILL_MASK)
    if head is None:
        return Usage("This model gives a vector for each token of a text.", "feature-extraction", "", _ENCODE)
    if head.task == "embed":
        description = (
            f"This model embeds a text as a vector of {architecture.hidden_size} numbers, with {head.pooling} pooling."
        )
        return Usage(description, "sentence-similarity", "", _EMBED.format(path=path), "sentence-transformers")
    if head.task == "tag":
        return Usage("This model tags each word of a text.", "token-classification", "ForTokenClassification", _TAG)
    if head.problem_type == "multi_label_classification":
        description, activation = "This model gives each label a probability of its own.", ".sigmoid()"
    elif head.problem_type == "regression" or len(head.labels) == 1:
        description, activation = "This model scores texts.", ""
    else:
        description, activation = f"This model sorts texts into {len(head.labels):,} classes.", ".softmax(-1)"
    texts = '"Your text.", "Its second text."' if input_format == PAIR else '"Your text."'
    snippet = _CLASSIFY.format(texts=texts, activation=activation)
    return Usage(description, "text-classification", "ForSequenceClassification", snippet, input_format=input_format)


def _language_model(model: Exported, input_format: str | None) -> Usage:
    if input_format is None and (tokenizer := model.own_tokenizer):
        can_chat = model.kind == "gpt" and tokenizer.backend.chat_template
        input_format = prompt_template_of(tokenizer) or (CHAT if can_chat else None)
    if model.is_reward_model:
        if input_format == CHAT:
            inputs = _CHAT.format(answer=', {"role": "assistant", "content": "Hi."}', options="")
        else:
            end = " + tokenizer.eos_token" * (model.architecture.reward_position == "end_of_answer")
            inputs = f'inputs = tokenizer({"".join(_example(input_format))!r}{end}, return_tensors="pt")'
        snippet = f"{inputs}\nprint(model(**inputs).logits[0, 0].item())"
        description = "This reward model scores an answer to a prompt. Higher is better."
        return Usage(
            description, "text-classification", "ForSequenceClassification", snippet, input_format=input_format
        )
    if input_format == CHAT:
        inputs = _CHAT.format(answer="", options="add_generation_prompt=True, ")
    else:
        prompt = "".join(_example(input_format)[:-1]) or "Your text"
        inputs = f'prompt = {prompt!r}\ninputs = tokenizer(prompt, return_tensors="pt")'
    if model.kind == "t5":
        description, model_class, answer = "This model turns a text into another text.", "ForSeq2SeqLM", ""
    else:
        description, model_class, answer = "This model generates text.", "ForCausalLM", _AFTER_THE_PROMPT
    snippet = f"{inputs}\n{_GENERATE.format(answer=answer)}"
    return Usage(description, "text-generation", model_class, snippet, input_format=input_format)


def _example(template: str | None) -> list[str]:
    """Fill a template with words that stand for its fields. The last piece is the answer."""
    with suppress(BadRecordError):  # A field of token ids cannot be shown as text.
        parsed = PromptTemplate(template or PLAIN_TEXT, "the prompt template", lambda *_: False)
        return [piece.text for piece in parsed.fill(Record("", {name: f"Your {name}" for name in parsed.field_names}))]
    return ["Your text", ""]
