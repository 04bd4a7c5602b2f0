"""How a reward function gets a group's images. Only those that it takes are sent to its process and decoded.

It gets PIL pictures in `images` and `image`. In chats, an image is a data URL in OpenAI's form, so that a
chat can be passed on to a judge as it is.
"""

from collections.abc import Collection
from copy import deepcopy
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.protocol.image_sources import map_image_parts
from pipeline.protocol.images import (
    ImageFiles,
    chat_image_hashes,
    data_url_part,
    decode_image,
    is_image_part,
    web_image,
)
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import Sample, is_chat

if TYPE_CHECKING:
    from PIL.Image import Image

Columns = dict[str, list[Any]]  # TRL's keyword arguments, each with an item for each sample

PICTURE_COLUMNS = ("images", "image")
CHAT_COLUMNS = ("prompts", "completions", "messages")


class Arguments(NamedTuple):
    """What a call sends to the function's process."""

    columns: Columns
    pictures: dict[str, list[list[str]]]  # for each of `PICTURE_COLUMNS` to fill, each sample's hashes
    files: ImageFiles

    @classmethod
    def of(cls, job: Group, samples: list[Sample], columns: Columns, taken: Collection[str]) -> "Arguments":
        """Add the images that the `taken` columns need. A `meta` column of the same name goes first."""
        if not job.image_files:
            return cls(columns, {}, {})
        pictures = {"images": [[*job.image_hashes, *_shown_in(sample)] for sample in samples]}
        pictures["image"] = [job.given_image_hashes[:1]] * len(samples)
        pictures = {
            name: column for name, column in pictures.items() if name in taken and name not in columns
        }
        chats = (
            one for name in CHAT_COLUMNS if name in taken for one in columns.get(name, ()) if is_chat(one)
        )
        needed = {hash for chat in chats for hash in chat_image_hashes(chat)}
        needed.update(hash for column in pictures.values() for hashes in column for hash in hashes)
        return cls(
            columns, pictures, {hash: job.image_files[hash] for hash in needed & job.image_files.keys()}
        )


def _shown_in(sample: Sample) -> list[str]:
    """Return the images of an episode's own sequence, and then once each the others of its branches."""
    own = sample.image_hashes or []
    others = dict.fromkeys(hash for branch in sample.branches or () for hash in branch.image_hashes or ())
    return [*own, *(hash for hash in others if hash not in own)]


class HeldFiles:
    """The files of a process's last call, which are not sent again: the calls on one group share them.

    The worker and the process each keep one, and pass every call through it in the same order.
    """

    def __init__(self) -> None:
        self._files: ImageFiles = {}

    def leave_out(self, arguments: Arguments) -> Arguments:
        """Return the arguments to send, in which a file that the process holds is empty."""
        held, self._files = self._files, arguments.files
        return arguments._replace(
            files={hash: b"" if hash in held else file for hash, file in self._files.items()}
        )

    def complete(self, arguments: Arguments) -> Arguments:
        """Return the arguments that were received, with all their files."""
        self._files = {hash: file or self._files[hash] for hash, file in arguments.files.items()}
        return arguments._replace(files=self._files)


def with_images(arguments: Arguments, taken: Collection[str]) -> Columns:
    """Return the columns as the function gets them."""
    files = arguments.files
    if not files and not arguments.pictures:
        return arguments.columns
    picture = cache(lambda hash: decode_image(files[hash]))
    url_part = cache(lambda hash: data_url_part(*web_image(files[hash])))

    def inline(part: dict[str, Any]) -> dict[str, Any]:
        return deepcopy(url_part(part["sha256"])) if is_image_part(part) and part["sha256"] in files else part

    columns = dict(arguments.columns)
    for name in columns.keys() & CHAT_COLUMNS & set(taken):
        columns[name] = [map_image_parts(one, inline) if is_chat(one) else one for one in columns[name]]
    for name, column in arguments.pictures.items():
        lists = [[_copy_on_write(picture(hash)) for hash in hashes] for hashes in column]
        columns[name] = lists if name == "images" else [next(iter(first), None) for first in lists]
    return columns


def _copy_on_write(picture: "Image") -> "Image":
    """Return a picture that shares these pixels until it is changed. A function may draw on it."""
    copy = picture._new(picture.im)
    copy.readonly = True
    return copy
