"""The CPU and CUDA devices: buffers, copies and launches."""

from chunkplan._devices.blocks import (
    Array,
    Borders,
    Chunk,
    Gathering,
    Padding,
    Piece,
    Pieces,
    Remote,
    on_host,
)
from chunkplan._devices.choice import DeviceChoice, device_of
from chunkplan._devices.cpu import CPU
from chunkplan._devices.cuda.device import gpus_have
from chunkplan._devices.cuda.gpu import STREAMS
from chunkplan._devices.device import Device, Report, Retry, Session
from chunkplan._devices.host import HostSession
from chunkplan._devices.placement import Placements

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
