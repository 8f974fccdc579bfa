"""Takes a saved conversation apart and puts it together again, so that a test can forge one."""

import ctypes
import os
import struct
from dataclasses import dataclass

import pydflash._native  # noqa: F401  It loads the library.

FRAME = 4 << 20

_hash_of = ctypes.CDLL("libpydflash.so", os.RTLD_NOLOAD)[
    "_ZN8pydflash7hash_ofESt17basic_string_viewIcSt11char_traitsIcEEm"
]
_hash_of.argtypes, _hash_of.restype = (ctypes.c_size_t, ctypes.c_char_p, ctypes.c_uint64), ctypes.c_uint64


@dataclass
class Parts:
    start: bytes
    """The header up to the state's numbers."""
    numbers: list[int]
    blobs: list[bytes]

    @classmethod
    def of(cls, data):
        def blob(place, size):
            frames = range(0, size, FRAME)
            pieces = (
                data[place + first + 8 * i :][: min(FRAME, size - first)] for i, first in enumerate(frames)
            )
            return b"".join(pieces), place + size + 8 * len(frames)

        def after_list(place, item_size):
            return place + 8 + item_size * struct.unpack_from("<Q", header, place)[0]

        header, place = blob(24, *struct.unpack_from("<Q", data, 16))
        at = after_list(after_list(0, 4), 1) + 24
        for _ in range(*struct.unpack_from("<Q", header, at - 8)):
            at = after_list(at + 16, 1)
        sizes_at, blobs = after_list(at, 4), []
        for (size,) in struct.iter_unpack("<Q", header[sizes_at + 8 :]):
            found, place = blob(place, size)
            blobs.append(found)
        return cls(
            header[:at], [number for (number,) in struct.iter_unpack("<i", header[at + 8 : sizes_at])], blobs
        )

    def file(self):
        sizes = list(map(len, self.blobs))
        header = self.start + struct.pack(f"<Q{len(self.numbers)}i", len(self.numbers), *self.numbers)
        header += struct.pack(f"<Q{len(sizes)}Q", len(sizes), *sizes)
        data = bytearray(b"PYDFCONV" + struct.pack("<QQ", 1, len(header)))
        for blob in header, *self.blobs:
            for first in range(0, len(blob), FRAME):
                frame = blob[first : first + FRAME]
                data += frame + struct.pack("<Q", _hash_of(len(frame), frame, len(data)))
        return bytes(data)
