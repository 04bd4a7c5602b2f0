"""Loads a checkpoint's transformers processor."""

import importlib
import json
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME, cached_file

from pipeline.protocol.errors import InvalidRequest
from workers.model.checkpoint import architecture


def has_towers(config: Any) -> bool:
    """Whether a config is that of a model which reads images."""
    return getattr(config, "vision_config", None) is not None


def load_processor(config: Any) -> Any:
    """Load a checkpoint's processor, without its part for video. An adapter that has none uses its base's."""
    name = config.name_or_path
    if not has_towers(config):
        raise InvalidRequest(f"{name} is a text-only model ({config.model_type}), and takes no images")
    source, files = processor_files(config)
    if not files:
        raise InvalidRequest(f"{name} takes no images, as it has no {IMAGE_PROCESSOR_NAME}")
    try:
        settings = (json.loads(file.read_bytes()) for file in files)
        named = [one["processor_class"] for one in settings if one.get("processor_class")]
        whole = _import_class(named[0] if named else PROCESSOR_MAPPING_NAMES[config.model_type])
        parts = [part for part in whole.get_attributes() if part != "video_processor"]  # it needs torchvision
        kind: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: parts)})
        omitted = dict.fromkeys(set(whole.get_attributes()) - set(parts))
        return kind.from_pretrained(source, trust_remote_code=False, **omitted)
    except (ImportError, AttributeError, LookupError, TypeError, ValueError) as error:
        reason = architecture.one_line(error)
        raise InvalidRequest(f"{name} takes no images, as its processor does not load: {reason}") from error


def processor_files(config: Any) -> tuple[str, list[Path]]:
    """Return which checkpoint has a model's processor, and the files of its settings."""
    for source in (config.name_or_path, architecture.base_name(config.name_or_path)):
        files = [find_file(source, filename) for filename in (PROCESSOR_NAME, IMAGE_PROCESSOR_NAME)]
        if any(files):
            break
    template = find_file(source, "chat_template.json") if any(files) else None
    return source, [file for file in (*files, template) if file]


def find_file(name: str, filename: str) -> Path | None:
    """Return a checkpoint's file, from its folder or from the hub, if it has one of that name."""
    with suppress(OSError):
        if file := cached_file(name, filename):
            return Path(file)
    return None


def _import_class(name: str) -> Any:
    """Import a processor's class, though it may ask for packages that images do not need."""
    path = getattr(transformers, name).__module__  # without those packages, this is a stand-in
    default, with_pil = (path.replace(".processing_", f".image_processing_{kind}") for kind in ("", "pil_"))
    borrows = not find_spec("torchvision") and default not in sys.modules and find_spec(with_pil)
    if borrows:  # Pixtral's imports a function from the one module, which the other has too
        sys.modules[default] = importlib.import_module(with_pil)
    try:
        module: Any = importlib.import_module(path)
    finally:
        if borrows:
            del sys.modules[default]
    if getattr(module, "num2words", True) is None:  # SmolVLM's counts a video's frames with it
        module.num2words = str
    return getattr(module, name)
