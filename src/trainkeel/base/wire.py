"""What TensorFlow's containers are made of: varints, protobuf fields and masked checksums."""

from collections.abc import Iterator

import google_crc32c

_FIXED_SIZES = {1: 8, 5: 4}


class Malformed(ValueError):
    """The bytes are not what they should be. Whoever catches it knows the file."""


def masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def framed(payload: bytes) -> bytes:
    """As a TFRecord: its length and its bytes, each followed by a checksum."""
    parts = (len(payload).to_bytes(8, "little"), payload)
    return b"".join(part + masked_crc(part).to_bytes(4, "little") for part in parts)


def varint(data: bytes | memoryview, start: int) -> tuple[int, int]:
    """The number, and the position after it."""
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise Malformed("a number in it does not end")


def fields(message: bytes | memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Each field's number, with its unsigned value or its bytes."""
    data, position = memoryview(message), 0
    while position < len(data):
        tag, position = varint(data, position)
        number, kind = divmod(tag, 8)
        if kind == 0:
            value, position = varint(data, position)
            yield number, value
            continue
        if kind == 2:
            size, position = varint(data, position)
        elif not (size := _FIXED_SIZES.get(kind, 0)):
            raise Malformed(f"a field has the unknown wire type {kind}")
        if position + size > len(data):
            raise Malformed("a field runs past the end of its message")
        part, position = data[position : position + size], position + size
        yield number, part if kind == 2 else int.from_bytes(part, "little")
