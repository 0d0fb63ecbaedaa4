"""Integers, checksums and msgpack."""

import msgpack


class UnknownError(Exception):
    """The file is of a later release."""


def require_known(what, found, known):
    if found not in known:
        raise UnknownError(f"{what} {found!r} is unknown: upgrade")


def _crc_of_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _CRC_TABLE[(crc ^ byte) & 255]
    return crc ^ 0xFFFFFFFF


def unpack_map(data):
    """An index or a manifest's body."""
    fields = msgpack.unpackb(data, unicode_errors="surrogatepass")
    for feature in fields["requires"]:
        require_known("feature", feature, ["opaque", "hptio.tree", "predictions"])
    return fields


class Cursor:
    def __init__(self, data):
        self.data, self.at = data, 0

    def take(self, count):
        self.at += count
        assert self.at <= len(self.data)
        return self.data[self.at - count : self.at]

    def integer(self, size):
        return int.from_bytes(self.take(size), "little")

    def sized(self):
        return Cursor(self.take(self.integer(4)))

    def check_crc(self):
        """Read the CRC32C of all that came before."""
        expected = crc32c(self.data[: self.at])
        assert self.integer(4) == expected

    def finish(self):
        assert self.at == len(self.data)
