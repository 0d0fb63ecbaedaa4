"""The fixed parts of an archive."""

import struct

STORED, DEFLATED = 0, 8
ENCRYPTED, HAS_DESCRIPTOR, UTF8 = 0x1, 0x8, 0x800
#: In a size or an offset: the real number is in the zip64 field.
SEE_ZIP64 = 0xFFFFFFFF
ZIP64_FIELD = 1

LOCAL_MAGIC = b"PK\x03\x04"
#: magic, version, flags, method, time, date, CRC, stored size, size, name length, extra length
LOCAL = struct.Struct("<4sHHHHHIIIHH")

CENTRAL_MAGIC = b"PK\x01\x02"
#: magic, two versions, flags, method, time, date, CRC, stored size, size, the lengths of name,
#: extra and comment, offset
CENTRAL = struct.Struct("<4sHHHHHHIIIHHH8xI")

DESCRIPTOR_MAGIC = b"PK\x07\x08"

END64_MAGIC = b"PK\x06\x06"
#: magic, length of the rest, two versions, the count twice, the directory's size and offset
END64 = struct.Struct("<4sQHH8xQQQQ")

LOCATOR_MAGIC = b"PK\x06\x07"
#: magic, offset of END64, disks
LOCATOR = struct.Struct("<4s4xQI")

END_MAGIC = b"PK\x05\x06"
#: magic, the count twice, the directory's size and offset, comment length
END = struct.Struct("<4s4xHHIIH")

#: id, length
FIELD = struct.Struct("<HH")
