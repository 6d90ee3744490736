"""data_seeds.py FOLDER writes small valid inputs for fuzz_data.c, in one folder for each reader."""

import gzip
import io
import struct
import sys
from pathlib import Path

from PIL import Image


def image(mode: str, kind: str, **options: object) -> bytes:
    out = io.BytesIO()
    Image.radial_gradient("L").resize((70, 45)).convert(mode).save(out, kind, **options)
    return out.getvalue()


def field(number: int, value: bytes) -> bytes:
    return bytes([number << 3 | 2, len(value) & 0x7F | 0x80, len(value) >> 7]) + value


def example(encoded: bytes, labels: bytes) -> bytes:
    picture = field(1, b"image/encoded") + field(2, field(1, field(1, encoded)))
    label = field(1, b"image/class/label") + field(2, field(3, labels))
    return field(1, field(1, picture) + field(1, label))


def checked(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def record(payload: bytes) -> bytes:
    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def pair(first: bytes, second: bytes) -> bytes:
    return bytes([len(first)]) + first + second


def seeds() -> dict[str, list[bytes]]:
    labels = struct.pack(">II", 0x801, 12) + bytes([0, 1, 2] * 4)
    grey = struct.pack(">IIII", 0x803, 12, 3, 2) + bytes(range(72))
    colour = struct.pack(">IIIII", 0x804, 12, 1, 2, 3) + bytes(range(72))
    small = example(b"GIF89a", b"\x08\x01")
    examples = [small, example(image("1", "PNG"), field(1, b"\x81\x01"))]
    jpegs = [image(mode, "JPEG", optimize=True) for mode in ("L", "RGB", "CMYK")]
    jpegs += [image("RGB", "JPEG", progressive=True), image("RGB", "JPEG", restart_marker_rows=1)]
    return {
        "idx": [
            pair(labels, grey),
            pair(labels, colour),
            pair(*map(gzip.compress, (labels, grey))),
        ],
        "cifar": [bytes(2 * 3073), bytes(3074)],
        "tfrecord": [pair(record(small), b"".join(map(record, examples)))],
        "example": examples,
        "labels": [b"0:background\n1:a\n2:b\n3:c\n", "# x\r\na\r\nb\r\nc".encode("utf-16")],
        "image": jpegs + [image(mode, "PNG") for mode in ("1", "P", "LA", "RGBA", "I;16")],
    }


if __name__ == "__main__":
    for reader, inputs in seeds().items():
        folder = Path(sys.argv[1], reader)
        folder.mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(inputs):
            (folder / f"seed-{number}").write_bytes(data)
