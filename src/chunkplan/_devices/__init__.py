"""The CPU and CUDA devices: buffers, copies and launches."""

from chunkplan._devices.choice import DeviceChoice, device_of
from chunkplan._devices.cpu import CPU
from chunkplan._devices.device import Array, Device

__all__ = ["CPU", "Array", "Device", "DeviceChoice", "device_of"]
