"""Images in TRL's chats, and what makes workers see them as the trainer does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pipeline import InvalidRequest
from pipeline.protocol.image_sources import map_image_parts, take_images
from pipeline.protocol.images import ImageFiles, chat_image_hashes, decode_image
from pipeline.protocol.samples import Chat, content_text
from workers.episodes.environment import is_parts
from workers.text.processor import load_processor


@dataclass(frozen=True)
class ImageChat:
    """A prompt or the replies of tools, with its images as a job has them."""

    chat: Chat
    files: ImageFiles

    @classmethod
    def of(cls, messages: Chat, trainer: Any) -> Self:
        """Read TRL's messages. The parts of one without images are joined, as a template joins them."""
        chat, files = take_images(messages, folder=Path())
        if files and not _has_processor(trainer):
            raise InvalidRequest("images need a model that reads them, and its processor as processing_class")
        return cls(list(map(_joined, chat)), files)

    @property
    def images(self) -> list[bytes]:
        """The file of each image part, in order."""
        return [self.files[hash] for hash in chat_image_hashes(self.chat)]

    def with_pictures(self) -> Chat:
        """Return the messages for TRL's processor."""
        return map_image_parts(
            self.chat, lambda part: {"type": "image", "image": decode_image(self.files[part["sha256"]])}
        )


def placeholder_ids(trainer: Any) -> list[int]:
    """Return the ids that TRL would take for an image or a video, so that they must not be sampled."""
    config = trainer.model.config
    ids = (getattr(config, name, None) for name in ("image_token_id", "video_token_id"))
    return [id for id in ids if id is not None] if _has_processor(trainer) else []


def sizing_options(trainer: Any) -> dict[str, Any]:
    """Return the settings in which the trainer's image processor differs from its checkpoint's.

    Workers take them as `processor_kwargs`, and refuse any that does more than size an image.
    """
    own = trainer.processing_class.image_processor
    settings, saved = own.to_dict(), load_processor(trainer.model.config).image_processor.to_dict()
    names = settings.keys() & own.valid_kwargs.__annotations__.keys()
    return {name: settings[name] for name in sorted(names) if settings[name] != saved.get(name)}


def _has_processor(trainer: Any) -> bool:
    return hasattr(trainer.processing_class, "image_processor")


def _joined(message: dict[str, Any]) -> dict[str, Any]:
    if is_parts(message.get("content")) and not chat_image_hashes([message]):
        return {**message, "content": content_text(message["content"])}
    return message
