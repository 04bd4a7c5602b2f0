"""Tiny random vision-language checkpoints with real processors, pictures for them, and their oracle."""

import hashlib
import io
import json
import os
import random
import shutil
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from pipeline.protocol.images import decode_image, image_hash, image_part
from tests.support import models, wrappers
from workers.text.processor import load_processor

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

_TEMPLATE = (
    "{% if tools %}<s>tools: {{ tools | tojson }}</s>{% endif %}"
    "{% for turn in messages %}<s>{{ turn.role }}: "
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{% for call in turn.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
_TOWER = {"image_size": 32, "patch_size": 8}
_FIRST_TOKEN = 259  # the id of a family's first token, which is its placeholder


def _smol(prefix):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    return SimpleNamespace(
        tokens=["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles],
        image="<image>",
        config={"scale_factor": 2, "pad_token_id": 2},
        tower=_TOWER,
        processor={"processor_class": f"{prefix}Processor", "image_seq_len": 4},
        pixels={
            "image_processor_type": f"{prefix}ImageProcessor",
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 32},
        },
    )


def _qwen(prefix, **tower):
    return SimpleNamespace(
        tokens=["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
        image="<|vision_start|><|image_pad|><|vision_end|>",
        config={"video_token_id": 260, "vision_start_token_id": 261, "vision_end_token_id": 262},
        tower={"patch_size": 8, **tower},
        processor={"processor_class": f"{prefix}Processor"},
        pixels={
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 8,
            "size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128},
        },
    )


_FAMILIES = {
    "idefics3": _smol("Idefics3"),
    "smolvlm": _smol("SmolVLM"),
    "qwen2_5_vl": _qwen("Qwen2_5_VL", window_size=32, fullatt_block_indexes=[0]),
    "qwen3_vl": _qwen("Qwen3VL", depth=2, deepstack_visual_indexes=[0, 1], num_position_embeddings=16),
    "qwen3_5": _qwen("Qwen3VL", num_position_embeddings=16),
    "gemma3": SimpleNamespace(
        tokens={
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        image="<start_of_image>",
        config={"mm_tokens_per_image": 16, "boi_token_index": 260, "eoi_token_index": 261},
        tower=_TOWER,
        processor={"processor_class": "Gemma3Processor", "image_seq_length": 16},
        pixels={"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
    ),
    "mistral3": SimpleNamespace(
        tokens=["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        image="[IMG]",
        config={"spatial_merge_size": 2},
        tower={"image_size": 128, "patch_size": 8},
        processor={"processor_class": "PixtralProcessor", "patch_size": 8, "spatial_merge_size": 2},
        pixels={
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": 8,
            "size": {"longest_edge": 128},
        },
    ),
    "llava": SimpleNamespace(
        tokens=["<image>"],
        image="<image>",
        config={"vision_feature_layer": -1},
        tower=_TOWER,
        processor={
            "processor_class": "LlavaProcessor",
            "patch_size": 8,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        pixels={
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 32},
            "crop_size": {"height": 32, "width": 32},
        },
    ),
}
FAMILIES = list(_FAMILIES)


@cache
def tiny_vlm(family):
    """The folder of a family's checkpoint. Test runs share it, so copy it before you change it."""
    sources = b"".join(Path(file).read_bytes() for file in (__file__, models.__file__, wrappers.__file__))
    version = hashlib.sha256(sources + transformers.__version__.encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir(), f"rollstream-vlms-{os.getuid()}-{version}", family)
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        with torch.random.fork_rng():
            _save(family, draft)
        try:
            draft.rename(folder)
        except OSError:  # another process was first
            shutil.rmtree(draft)
    return str(folder)


@torch.no_grad()
def _save(family, folder):
    spec, (text, tower) = _FAMILIES[family], wrappers.WRAPPERS[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, text_config={**models._COMMON, **text}, vision_config=tower | spec.tower, **spec.config
    )
    config.image_token_id = _FIRST_TOKEN
    model = AutoModelForImageTextToText.from_config(config)
    of_text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    for weight in model.parameters():  # as they are made, some towers give next to nothing
        if weight not in of_text and weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
    model.save_pretrained(folder)

    tokenizer = models._tokenizer()
    named = spec.tokens if isinstance(spec.tokens, dict) else {}
    tokenizer.add_tokens(list(named.values() or spec.tokens), special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", spec.image)
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | named))
    (folder / "processor_config.json").write_text(json.dumps(spec.processor))
    (folder / "preprocessor_config.json").write_text(json.dumps(spec.pixels))


def picture(seed=0, size=(64, 48)):
    """A PNG of random blocks of colour. At this size, it has 12 to 31 tokens."""
    blocks = Image.frombytes("RGB", (4, 4), random.Random(seed).randbytes(48))
    file = io.BytesIO()
    blocks.resize((size, size) if isinstance(size, int) else size, Image.Resampling.NEAREST).save(file, "PNG")
    return file.getvalue()


def chat(*parts, role="user"):
    """A job's chat of one message with these texts and files, and the files by their hashes."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else image_part(image_hash(part))
        for part in parts
    ]
    files = {image_hash(part): part for part in parts if isinstance(part, bytes)}
    return [{"role": role, "content": content}], files


@cache
def processor_of(folder):
    config = AutoConfig.from_pretrained(folder)
    config.name_or_path = folder
    return load_processor(config)


@cache
def plain_vlm(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def oracle_ids(folder, messages, files, processor_kwargs=None, **options):
    """The ids that the processor's own `apply_chat_template` gives for a job's chat."""

    def with_pictures(content):
        if not isinstance(content, list):
            return content
        return [
            {"type": "image", "image": decode_image(files[part["sha256"]])} if "sha256" in part else part
            for part in content
        ]

    [ids] = transformers.ProcessorMixin.apply_chat_template(  # SmolVLM's own asks the video processor
        processor_of(folder),
        [{**message, "content": with_pictures(message["content"])} for message in messages],
        tokenize=True,
        processor_kwargs=dict(processor_kwargs or {}),
        **{"add_generation_prompt": True, **options},
    )
    return list(map(int, ids))


@torch.no_grad()
def oracle_logprobs(
    model, prompt_ids, completion, files, processor_kwargs=None, temperature=1.0, positions=None
):
    """The completion's logprobs in the wrapper's own pass. `model` is a folder, or was loaded from one.

    The images lie at `positions`, or else take the first placeholders. Any other placeholder is plain text.
    """
    model = plain_vlm(model) if isinstance(model, str) else model
    processor, placeholder = processor_of(model.name_or_path), model.config.image_token_id
    ids = torch.tensor([[*prompt_ids, *completion]])
    inputs, in_image = {}, torch.zeros_like(ids, dtype=torch.bool)
    if files:
        pictures = [decode_image(file) for file in (files.values() if isinstance(files, dict) else files)]
        text = [processor.image_token * len(pictures)]
        inputs = processor(text=text, images=[pictures], return_tensors="pt", **processor_kwargs or {})
        in_image = (ids == placeholder).cumsum(1) <= (inputs.pop("input_ids") == placeholder).sum()
        del inputs["attention_mask"]
    if positions:
        in_image = torch.tensor([[any(a <= at < b for a, b in positions) for at in range(ids.shape[1])]])
    in_image &= ids == placeholder
    inputs = {name: in_image.long() if "token_type" in name else value for name, value in inputs.items()}

    # The wrapper would scatter into every placeholder, so it sees another id with that one's embedding.
    stray, embedding = (ids == placeholder) & ~in_image, model.get_input_embeddings()
    own = embedding(torch.tensor(placeholder))
    with embedding.register_forward_hook(lambda _, args, out: torch.where(stray[..., None], own, out)):
        logits = model(input_ids=ids.masked_fill(stray, 0), **inputs).logits[0, len(prompt_ids) - 1 : -1]
    rows = (logits.float() / (temperature or 1.0)).log_softmax(-1)
    return rows[range(len(completion)), list(completion)].tolist()
