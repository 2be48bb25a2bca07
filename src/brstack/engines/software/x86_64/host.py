"""What the back end needs of the processor that it runs on."""

import struct

from brstack.model.errors import UnsupportedError

_AT_HWCAP2, _HWCAP2_FSGSBASE = 26, 2


def check_processor() -> None:
    with open("/proc/self/auxv", "rb") as file:
        features = dict(struct.iter_unpack("QQ", file.read())).get(_AT_HWCAP2, 0)
    if not features & _HWCAP2_FSGSBASE:
        raise UnsupportedError(
            "the software engine needs the FSGSBASE instructions; "
            "boot without `nofsgsbase`, or give this guest a newer CPU model"
        )
