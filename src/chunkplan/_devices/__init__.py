"""The CPU and CUDA devices: buffers, copies and launches."""

from chunkplan._devices.choice import DeviceChoice, Placements, device_of
from chunkplan._devices.cpu import CPU, HostSession
from chunkplan._devices.cuda_device import gpus_have
from chunkplan._devices.cuda_session import STREAMS
from chunkplan._devices.device import (
    Array,
    Borders,
    Chunk,
    Device,
    Gathering,
    Padding,
    Piece,
    Pieces,
    Remote,
    Report,
    Retry,
    Session,
    on_host,
)

__all__ = [
    "CPU",
    "STREAMS",
    "Array",
    "Borders",
    "Chunk",
    "Device",
    "DeviceChoice",
    "Gathering",
    "HostSession",
    "Padding",
    "Piece",
    "Pieces",
    "Placements",
    "Remote",
    "Report",
    "Retry",
    "Session",
    "device_of",
    "gpus_have",
    "on_host",
]
