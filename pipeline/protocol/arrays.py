"""The base class of all messages, and field types for lists of numbers, which travel as packed arrays.

A list costs about 36 bytes a number, and time to build. So a decoded message validates the bytes and keeps
them as a `PackedArray`, which becomes a list when its field is first read.
"""

import math
import struct
from collections.abc import Callable, Generator, Iterator
from typing import Annotated, Any, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializationInfo,
    TypeAdapter,
    ValidationError,
    WrapValidator,
)
from pydantic.fields import FieldInfo

from pipeline.protocol.errors import InvalidRequest, explain
from pipeline.protocol.limits import MAX_FLOAT

WIRE = {"wire": True}  # the serialisation context that asks for bytes in place of lists
_FORMATS = {"uint8": "B", "int32": "i", "float32": "f", "float64": "d"}

# A number's last byte holds its sign and the top of its exponent. These values of it prove the number valid.
_VALID_IDS = {"int32": bytes(range(0x80))}  # not negative
_VALID_MASK = {"uint8": bytes([0, 1])}
_VALID_FLOATS = {
    "float32": bytes(byte for byte in range(256) if byte & 0x7F < 0x7F),  # of a size under 2**127
    "float64": bytes(byte for byte in range(256) if byte & 0x7F < 0x47),  # of a size under 2**113
}


class PackedArray:
    """A vector or a matrix as bytes. It never changes, and it compares and prints as its list does."""

    __slots__ = ("data", "dtype", "shape")
    # For `model_dump(serialize_as_any=True)`, which passes over the fields' own serialisers.
    __pydantic_serializer__ = TypeAdapter(Annotated[Any, PlainSerializer(list)]).serializer

    def __init__(self, dtype: str, shape: list[int], data: bytes) -> None:
        self.dtype = dtype
        self.shape = shape
        self.data = data

    def tolist(self) -> list[Any]:
        """Return a new list of the numbers, or of the rows."""
        layout = f"<{self.shape[-1]}{_FORMATS[self.dtype]}"
        if len(self.shape) == 1:
            return list(struct.unpack(layout, self.data))
        return [list(row) for row in struct.iter_unpack(layout, self.data)] if self.data else []

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PackedArray | list):
            return NotImplemented
        return len(self) == len(other) and self.tolist() == list(other)

    def __repr__(self) -> str:
        return repr(self.tolist())


Array = PackedArray | list[Any]


def as_list(array: Array) -> list[Any]:
    """Return a packed array's numbers, or a list itself."""
    return array.tolist() if isinstance(array, PackedArray) else array


def row_lengths(rows: Array) -> set[int]:
    """Return the lengths that a matrix's rows have, without unpacking it."""
    return {rows.shape[1]} if isinstance(rows, PackedArray) else set(map(len, rows))


def count_ones(mask: Array) -> int:
    """Return how many ones a mask has, without unpacking it."""
    return (mask.data if isinstance(mask, PackedArray) else mask).count(1)


def _flatten(values: list[Any]) -> tuple[list[int], tuple[Any, ...]]:
    """Return the shape and the numbers of a list of numbers, or of equally long rows."""
    if values and isinstance(values[0], list):
        return [len(values), len(values[0])], tuple([value for row in values for value in row])
    return [len(values)], tuple(values)


def pack_ids(ids: list[Any]) -> PackedArray:
    """Pack token ids, or rows of them."""
    shape, flat = _flatten(ids)
    return PackedArray("int32", shape, struct.Struct(f"<{len(flat)}i").pack(*flat))


def pack_mask(mask: list[Any]) -> PackedArray:
    """Pack zeros and ones, a byte each."""
    return PackedArray("uint8", [len(mask)], bytes(mask))


def pack_floats(values: list[Any]) -> PackedArray:
    """Pack numbers, or rows of them, as float32 if that changes none."""
    shape, flat = _flatten(values)
    narrow = struct.Struct(f"<{len(flat)}f")
    data = narrow.pack(*flat)
    if narrow.unpack(data) == flat:  # our logprobs are float32, but those made elsewhere may not be
        return PackedArray("float32", shape, data)
    return PackedArray("float64", shape, struct.Struct(f"<{len(flat)}d").pack(*flat))


def _from_wire(fields: dict[Any, Any]) -> PackedArray:
    match fields:
        case {"dtype": str(dtype), "shape": [int()] | [int(), int()] as shape, "data": bytes(data)} if (
            dtype in _FORMATS
            and all(size > 0 for size in shape[1:])
            and len(data) == math.prod(shape) * struct.calcsize(_FORMATS[dtype])
        ):
            return PackedArray(dtype, [int(size) for size in shape], data)
    raise ValueError("an array needs a known dtype, and a shape that fits its data")


def _reader(valid_last_bytes: dict[str, bytes], ndim: int) -> WrapValidator:
    """Return a validator that keeps an array packed if its bytes prove it valid.

    Anything else, such as a list, a tensor or a doubtful array, is validated as a list, number by number.
    """

    def is_valid(array: PackedArray) -> bool:
        if not array.data or len(array.shape) != ndim or array.dtype not in valid_last_bytes:
            return False
        size = struct.calcsize(_FORMATS[array.dtype])
        return not array.data[size - 1 :: size].translate(None, delete=valid_last_bytes[array.dtype])

    def read(value: Any, validate: Callable[[Any], Any]) -> Any:
        if isinstance(value, dict):
            value = _from_wire(value)
        if isinstance(value, PackedArray) and is_valid(value):
            return value
        return validate(value.tolist() if hasattr(value, "tolist") else value)

    return WrapValidator(read)


def _writer(pack: Callable[[list[Any]], PackedArray]) -> PlainSerializer:
    """Return a serialiser that gives bytes for the wire, and a list for anyone else."""

    def write(array: Any, info: SerializationInfo) -> Any:
        if info.context is not WIRE:
            return as_list(array)
        packed = array if isinstance(array, PackedArray) else pack(array)
        return {"dtype": packed.dtype, "shape": packed.shape, "data": packed.data}

    return PlainSerializer(write)


_WRITE_IDS = _writer(pack_ids)
_WRITE_MASK = _writer(pack_mask)
_WRITE_FLOATS = _writer(pack_floats)

TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Number = Annotated[float, Field(allow_inf_nan=False, ge=-MAX_FLOAT, le=MAX_FLOAT)]

Ids = Annotated[list[TokenId], _reader(_VALID_IDS, ndim=1), _WRITE_IDS]
IdRows = Annotated[list[list[TokenId]], _reader(_VALID_IDS, ndim=2), _WRITE_IDS]
Mask = Annotated[list[Annotated[int, Field(ge=0, le=1)]], _reader(_VALID_MASK, ndim=1), _WRITE_MASK]
Floats = Annotated[list[Number], _reader(_VALID_FLOATS, ndim=1), _WRITE_FLOATS]
FloatRows = Annotated[list[list[Number]], _reader(_VALID_FLOATS, ndim=2), _WRITE_FLOATS]


def is_array(field: FieldInfo) -> bool:
    """True if a field has one of the array types, alone or with `| None`."""
    nested = [mark for member in get_args(field.annotation) for mark in getattr(member, "__metadata__", ())]
    writers = (_WRITE_IDS, _WRITE_MASK, _WRITE_FLOATS)
    return any(mark is writer for mark in (*field.metadata, *nested) for writer in writers)


class _UnpackOnRead:
    """The descriptor of an array field. The first read replaces the packed array with its list.

    The reader may change that list, so the bytes are not kept.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, message: BaseModel | None, owner: type | None = None) -> Any:
        if message is None or self._name not in message.__dict__:
            raise AttributeError(self._name)  # as for any other field
        value = message.__dict__[self._name]
        if type(value) is PackedArray:
            value = message.__dict__[self._name] = value.tolist()
        return value

    def __set__(self, message: BaseModel, value: Any) -> None:
        message.__dict__[self._name] = value

    def __delete__(self, message: BaseModel) -> None:
        del message.__dict__[self._name]


class Message(BaseModel):
    """The base class of everything that is sent through Redis. Unknown fields are refused."""

    model_config = ConfigDict(extra="forbid")

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        for name, field in cls.model_fields.items():
            if is_array(field):
                setattr(cls, name, _UnpackOnRead(name))

    @classmethod
    def checked(cls, /, **fields: Any) -> Self:
        """Build a message from users' input. Bad input raises `InvalidRequest`, which names the field."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidRequest(explain(error)) from None

    def peek(self, name: str) -> Any:
        """Return an array field without unpacking it: a `PackedArray`, a list or None."""
        return self.__dict__[name]

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        """Yield each field's name and value, so that `dict(message)` holds lists."""
        for name, _ in super().__iter__():
            yield name, getattr(self, name)
