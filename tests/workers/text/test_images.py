"""Chats with images as ids, spans and tensors. The oracle is the model's own processor."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch

from pipeline import InvalidRequest, PromptTooLong
from pipeline.client.jobs import make_job
from pipeline.protocol.images import decode_image, image_hash
from pipeline.protocol.samples import ChatOptions
from tests.support.vision import FAMILIES, chat, oracle_ids, picture, processor_of, tiny_vlm
from tests.workers.text.test_chat import calling, template, turn
from workers.text import images
from workers.text.tokenizer import Tokenizer
from workers.validation import encode_prompt

A, B = picture(1), picture(2, (40, 70))
FILES = {image_hash(file): file for file in (A, B)}
QUICK = "qwen2_5_vl"
PLACEHOLDER = 259


def shown(*parts, role="user"):
    return chat(*parts, role=role)[0]


def expand(tokenizer, messages, files=FILES, **options):
    options = ChatOptions(**options)
    return tokenizer.images.expand(tokenizer.render_chat(messages, options), files, options.processor_kwargs)


@pytest.fixture(scope="module")
def qwen():
    return Tokenizer(tiny_vlm(QUICK))


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(tiny_vlm(QUICK), tmp_path / "copy"))


@pytest.mark.parametrize(
    "family", [name if name == QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_ids_and_tensors_are_the_processors(family):
    folder = tiny_vlm(family)
    tokenizer = Tokenizer(folder)
    messages = [*shown(B, role="system"), *shown("One,", "two."), turn("assistant", "So?"), *shown(A, B, "?")]
    ids, positions = expand(tokenizer, messages)
    assert ids == oracle_ids(folder, messages, FILES) == tokenizer.encode_prompt(messages, files=FILES)
    spans = tokenizer.images.spans(ids, [B, A, B], None)
    assert [(span.start, span.end) for span in spans] == positions
    assert spans[0].key == spans[2].key != spans[1].key

    processor = processor_of(folder)
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    pictures = [[decode_image(file) for file in (B, A, B)]]
    expected = processor(text=[text], images=pictures, add_special_tokens=False, return_tensors="pt")
    del expected["input_ids"], expected["attention_mask"]
    torch.testing.assert_close(tokenizer.images.model_inputs(ids, [B, A, B], None), dict(expected))


def test_the_processors_template_and_its_bos(copy):
    """This template has no BOS, so the processor adds one."""
    own = "{% for part in messages[0].content %}{{ part.text or '<|image_pad|>' }}{% endfor %}"
    settings = json.loads((copy / "tokenizer_config.json").read_text())
    (copy / "chat_template.jinja").unlink()
    (copy / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "{{ messages }}"}))
    (copy / "chat_template.json").write_text(json.dumps({"chat_template": own}))
    tokenizer, messages = Tokenizer(str(copy)), shown(A, "?")
    ids, _ = expand(tokenizer, messages)
    assert ids == oracle_ids(str(copy), messages, FILES)
    assert ids[:2] == [1, PLACEHOLDER]
    assert tokenizer.images.expand(images.image_mark(image_hash(A)), FILES, None, whole=False)[0] == ids[1:-1]


def test_an_image_in_a_tools_reply(qwen):
    messages = calling({"a": 730})
    messages[-1]["content"] = shown("Here:", A)[0]["content"]
    options = {"chat_template": template("qwen3_vl")}
    oracle = [{"content": "", **{k: v for k, v in message.items() if v}} for message in messages]
    assert expand(qwen, messages, **options)[0] == oracle_ids(tiny_vlm(QUICK), oracle, FILES, **options)


@pytest.mark.parametrize("image", ["<image>", "<|vision_start|><|image_pad|><|vision_end|>"])
async def test_a_text_has_the_usual_placeholder_or_the_models_own(qwen, image):
    job = make_job(f"{image}?", images=[A], processor_kwargs={"min_pixels": 1})
    await encode_prompt(qwen, job)
    assert job.prompt_ids == [1, 261, *[PLACEHOLDER] * 12, 262, *qwen.encode("?")]
    assert job.image_positions == [(2, 14)]


def test_a_template_that_drops_an_image_is_refused(qwen):
    messages = [*shown("Be brief.", A, role="system"), *shown(B)]
    with pytest.raises(InvalidRequest, match=r"leave out an image of messages\[0\], whose role is 'system'"):
        expand(qwen, messages, chat_template=template("qwen3_vl"))
    with pytest.raises(InvalidRequest, match=r"leave out messages\[0\]"):
        expand(qwen, messages, chat_template="{% for turn in messages %}{{ turn.content }}{% endfor %}")


def test_a_template_that_would_swap_images_is_refused(qwen):
    parts = "{% for part in turn.content %}{{ part.text or '<|image_pad|>' }}{% endfor %}"
    system_last = "{% for turn in messages | sort(true, attribute='role') %}" + parts + "{% endfor %}"
    for messages in [*shown(A, role="system"), *shown(B)], [*shown("So", A, role="system"), *shown(B, "?")]:
        with pytest.raises(InvalidRequest, match="another order"):
            expand(qwen, messages, chat_template=system_last)
    _, positions = expand(
        qwen, [*shown("So", role="system"), *shown(B), *shown(A)], chat_template=system_last
    )
    assert len(positions) == 2


def test_large_pictures_are_decoded_one_at_a_time(qwen, monkeypatch):
    def decode(file):
        active.append(file)
        time.sleep(0.02)
        counts.append(len(active))
        active.remove(file)
        return decode_image(file)

    active, counts = [], []
    monkeypatch.setattr(images, "_LARGE_PIXELS", 64 * 48 - 1)
    monkeypatch.setattr(images, "decode_image", decode)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(qwen.images.ids_of, map(picture, range(10, 14))))
    assert counts == [1] * 4


def test_text_that_spells_a_placeholder_is_text(qwen):
    bare = "{% for part in messages[0].content %}{{ part.text or '<|image_pad|>' }}{% endfor %}"
    spelled = "<|image_pad|>" * 12  # as many as the image has, right before it
    ids, positions = expand(qwen, shown(spelled, A, "<|image_pad|>"), chat_template=bare)
    assert (ids, positions) == ([1, *[PLACEHOLDER] * 25], [(13, 25)])
    types = qwen.images.model_inputs(ids, [A], None, positions)["mm_token_type_ids"]
    assert types.tolist() == [[0] * 13 + [1] * 12 + [0]]
    with pytest.raises(InvalidRequest, match=r"gives 12 placeholder tokens .* the ids have 25"):
        qwen.images.spans(ids, [A], None)
    with pytest.raises(InvalidRequest, match="stand for an image"):
        qwen.render_chat([turn("user", images.image_mark(image_hash(A)))], ChatOptions())


@pytest.mark.parametrize(
    "positions", [[(0, 12), (11, 23)], [(0, 12), (12, 23)], [(0, 12), (12, 25)], [(0, 12)]]
)
def test_positions_that_do_not_fit_are_refused(qwen, positions):
    with pytest.raises(InvalidRequest, match=r"other tokens for image 2|2 images and 1 image_positions"):
        qwen.images.spans([PLACEHOLDER] * 24, [A, A], None, positions)


def test_processor_kwargs_size_an_image(qwen):
    ids, [(start, end)] = expand(qwen, shown(A), processor_kwargs={"max_pixels": 48 * 32})
    size = {"shortest_edge": 32 * 32, "longest_edge": 48 * 32}
    assert ids == oracle_ids(tiny_vlm(QUICK), shown(A), FILES, {"size": size})
    assert end - start < len(qwen.images.ids_of(A))
    [one], [other] = (qwen.images.spans(ids, [A], {"max_pixels": 48 * 32 + more}) for more in (0, 1))
    assert one.key != other.key


@pytest.mark.parametrize(
    ("kwargs", "error"),
    [
        ({"do_image_splitting": False}, "no sizing option 'do_image_splitting'; it has max_pixels, min"),
        ({"patch_size": 1}, "no sizing option 'patch_size'"),
        ({"min_pixels": 10**12}, "min_pixels must be a number from 1 to 16777216"),
        ({"size": {"shortest_edge": 10**12}}, "shortest_edge must be a number"),
        ({"max_pixels": "many"}, "max_pixels must be a number"),
        ({"size": {"height": 9}}, "size must be an object with longest_edge or shortest_edge"),
    ],
)
def test_bad_processor_kwargs(qwen, kwargs, error):
    with pytest.raises(InvalidRequest, match=error):
        qwen.images.ids_of(A, kwargs)


@pytest.mark.parametrize(
    ("file", "error"),
    [(A[:-40], "cannot be decoded"), (b"text", "not an image"), (picture(0, (201, 1)), "at most 200 times")],
    ids=["truncated", "text", "thin"],
)
def test_bad_pictures(qwen, file, error):
    with pytest.raises(InvalidRequest, match=error):
        qwen.images.ids_of(file)


def test_a_picture_is_decoded_once_and_none_past_the_context(qwen, monkeypatch):
    decoded = []
    monkeypatch.setattr(images, "decode_image", lambda file: decoded.append(file) or decode_image(file))
    file = picture(3)
    for _ in range(2):
        qwen.images.model_inputs(expand(qwen, *chat(file))[0], [file], None)
    assert decoded == [file]
    with pytest.raises(PromptTooLong, match="516 tokens for 43 of 44 images"):
        expand(qwen, *chat(*[file] * 43, picture(4)))
    assert decoded == [file]


def test_text_loads_no_processor_and_workers_are_compared_on_its_settings(qwen, copy):
    assert Tokenizer(str(copy)).template_fingerprint == qwen.template_fingerprint
    (copy / "processor_config.json").write_text('{"processor_class": "Custom"}')
    tokenizer = Tokenizer(str(copy))
    assert tokenizer.template_fingerprint != qwen.template_fingerprint
    assert tokenizer.encode_prompt(shown("Hi")) == qwen.encode_prompt(shown("Hi"))
    with pytest.raises(InvalidRequest, match=r"copy takes no images, as its processor does not load.*Custom"):
        expand(tokenizer, shown(A))


def test_a_text_model_refuses_images(tiny):
    with pytest.raises(InvalidRequest, match=r"text-only model \(llama\), and takes no images"):
        expand(Tokenizer(tiny()), shown(A))


def test_an_adapter_uses_its_bases_processor(qwen, tmp_path):
    config = peft.LoraConfig(base_model_name_or_path=tiny_vlm(QUICK), target_modules=["q_proj"])
    config.save_pretrained(tmp_path)
    assert expand(Tokenizer(str(tmp_path)), shown(A)) == expand(qwen, shown(A))
