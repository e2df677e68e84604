"""NVLink and PCIe traffic on GPUs without GPM."""

import struct
from ctypes import byref, c_uint, create_string_buffer
from typing import Any

from pymon.sampler.gpu import nvml

_NVLINK_TX, _NVLINK_RX, _ALL_LINKS = 138, 139, 0xFFFFFFFF
# nvmlFieldValue_t: field, scope, two times, the value's type, the field's own answer, the value.
_FIELD = struct.Struct("II16xII8s")
_VALUE_FORMATS = {0: "d", 1: "I", 2: "L", 3: "Q", 4: "q", 5: "i", 6: "H"}


class Links:
    def __init__(self, handle: Any, check: nvml.Check) -> None:
        self._handle, self._check = handle, check
        self._get_fields = nvml.function("nvmlDeviceGetFieldValues")
        self._get_pcie = nvml.function("nvmlDeviceGetPcieThroughput")
        self._question = b"".join(
            _FIELD.pack(field, _ALL_LINKS, 0, 0, b"") for field in (_NVLINK_TX, _NVLINK_RX)
        )
        self._fields = create_string_buffer(len(self._question))

    def nvlink_kib(self) -> list[int | None]:
        """Sent and received since the driver loaded."""
        self._fields.raw = self._question
        if not self._check("NVLink", self._get_fields(self._handle, 2, self._fields)):
            return [None, None]
        return [
            int(struct.unpack_from(_VALUE_FORMATS[kind], value)[0])
            if self._check("NVLink traffic", code) and kind in _VALUE_FORMATS
            else None
            for _, _, kind, code, value in _FIELD.iter_unpack(self._fields.raw)
        ]

    def pcie_mib_s(self) -> list[float | None]:
        """Sent and received. The driver watches each for 20 ms."""
        rate = c_uint()
        return [
            round(rate.value / 1024, 1)
            if self._check("PCIe traffic", self._get_pcie(self._handle, direction, byref(rate)))
            else None
            for direction in (0, 1)
        ]
