"""Why a sequential JPEG has bytes to spare after its last block, which its Huffman codes tell.

A camera's padding follows a faultless picture. But garbled data can also fill the picture too early, and so can other
bytes that took the place of its end. libjpeg says the same of all three.

Huffman codes fall into step by themselves, so reading can start anywhere, and a few kilobytes are enough.
"""

from functools import cache
from itertools import cycle
from typing import NamedTuple

import numpy as np

from pipeline.images import jpeg

# In bytes
READ_AHEAD = 8  # libjpeg counts as used what is in its bit buffer. A smaller surplus is too little to judge
_TAIL = 8192  # what is read
_JUDGED = 4096  # its last part, by which the reading has fallen into step

_CODE_BITS = 16  # the longest code
_SIXTEEN_ZEROS = 0xF0  # an AC symbol; every other without value bits ends its block
_AC = 0x10  # added to a table's number

Table = list[tuple[int, int]]  # for every 16 bits, the length and symbol of the code that they start with


class BlockTables(NamedTuple):
    dc: Table
    ac: Table


class Reading(NamedTuple):
    last_fault: int  # the byte at which the data last made no sense, or -1
    ends_whole: bool  # the data ends with the last block of an MCU, and padding


def is_garbled(file: bytes, scan: bytes, surplus: int) -> bool:
    """Whether it is damage that made libjpeg leave `surplus` bytes at the end of `scan`, the file's compressed data."""
    blocks = _blocks_of_mcu(file)

    # Bytes that are themselves the end of a picture are left over because something before them is wrong.
    tail = _unstuffed(scan)[-_TAIL:]
    reading = _read(tail, blocks)
    judged = min(surplus + 2 * READ_AHEAD, _JUDGED)  # with the seam between the picture and the surplus
    if reading.ends_whole and reading.last_fault < max(0, len(tail) - judged):
        return True

    # Foreign bytes that were taken for the last blocks break the code's rules.
    used = _unstuffed(scan[:-surplus])[:-READ_AHEAD]
    tail = used[-_TAIL:]
    if _read(tail, blocks).last_fault < max(0, len(tail) - _JUDGED):
        return False
    return _read(used, blocks).last_fault >= 0  # from the start, in case a flat area kept the reading out of step


def _unstuffed(data: bytes) -> bytes:
    return data.replace(b"\xff\0", b"\xff")


def _read(data: bytes, blocks: list[BlockTables]) -> Reading:
    """Follow the codes from block to block, as if `data` began with an MCU."""
    size = 8 * len(data)
    padded = data + bytes(3)
    last_fault = -1
    at = 0  # in bits
    for number, block in cycle(enumerate(blocks)):
        left = size - at
        if number == 0 and 0 <= left < 8 and all(data[-1] >> bit & 1 for bit in range(left)):
            return Reading(last_fault, True)
        coefficient = 0
        while coefficient < 64:
            if at >= size:
                return Reading(last_fault, False)
            byte, bit = divmod(at, 8)
            upcoming = int.from_bytes(padded[byte : byte + 3], "big") >> (8 - bit) & 0xFFFF
            length, symbol = (block.ac if coefficient else block.dc)[upcoming]
            zeros, value_bits = divmod(symbol, 16)
            at += max(length, 1) + value_bits
            end_of_block = coefficient and not value_bits and symbol != _SIXTEEN_ZEROS
            coefficient = 64 if end_of_block else coefficient + zeros + 1
            if (length == 0 or coefficient > 64) and at <= size:
                last_fault = byte
    return Reading(last_fault, False)


def _blocks_of_mcu(file: bytes) -> list[BlockTables]:
    layout = jpeg.layout(file)
    assert layout is not None
    definitions = _standard_definitions() | _definitions(file)
    tables = {number: _table(definition) for number, definition in definitions.items()}
    sampling = dict(zip(layout.components[::3], layout.components[1::3], strict=True))
    _, start, end = layout.segments[-1]
    components = file[start + 5 : end - 3]
    blocks = []
    for component, choice in zip(components[::2], components[1::2], strict=True):
        dc, ac = divmod(choice, 16)
        across, down = divmod(sampling[component], 16)
        count = across * down if len(sampling) > 1 else 1
        blocks += [BlockTables(tables[dc], tables[_AC + ac])] * count
    return blocks


def _definitions(file: bytes) -> dict[int, bytes]:
    """Each table as it is stored: how many codes there are of each length, then their symbols."""
    layout = jpeg.layout(file)
    assert layout is not None
    definitions = {}
    for marker, start, end in layout.segments:
        at = start + 4
        while marker == jpeg.HUFFMAN_TABLES and at < end:
            size = _CODE_BITS + sum(file[at + 1 : at + 1 + _CODE_BITS])
            definitions[file[at]] = file[at + 1 : at + 1 + size]
            at += 1 + size
    return definitions


@cache
def _standard_definitions() -> dict[int, bytes]:
    """The tables that Motion JPEG leaves out, which are those that libjpeg writes by default."""
    import simplejpeg

    return _definitions(simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8)))


def _table(definition: bytes) -> Table:
    symbols = iter(definition[_CODE_BITS:])
    table: Table = []
    for length, count in enumerate(definition[:_CODE_BITS], 1):
        for _ in range(count):
            table += [(length, next(symbols))] * (1 << (_CODE_BITS - length))
    return table + [(0, 0)] * ((1 << _CODE_BITS) - len(table))
