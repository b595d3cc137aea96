"""What `torch.cuda.get_device_properties` gives."""

from torch_fake.cuda.presets import GpuPreset
from torch_fake.cuda.visibility import uuid_of

_FROM_PRESET = (
    "name", "major", "minor", "total_memory", "multi_processor_count", "max_threads_per_multi_processor",
    "max_threads_per_block", "shared_memory_per_block", "shared_memory_per_block_optin",
    "shared_memory_per_multiprocessor", "regs_per_multiprocessor", "warp_size", "L2_cache_size", "clock_rate",
    "memory_clock_rate", "memory_bus_width",
)  # fmt: skip


class DeviceProperties:
    is_integrated = is_multi_gpu_board = pci_device_id = pci_domain_id = 0

    def __init__(self, preset: GpuPreset, card: int) -> None:
        vars(self).update({name: getattr(preset, name) for name in _FROM_PRESET})
        self.gcnArchName = preset.name
        self.pci_bus_id = card
        self.uuid = uuid_of(card)
        self._preset = preset

    def __repr__(self) -> str:
        preset = self._preset
        return (
            f"_CudaDeviceProperties(name='{preset.name}', major={preset.major}, minor={preset.minor}, "
            f"total_memory={preset.total_memory >> 20}MB, multi_processor_count={preset.multi_processor_count}, "
            f"uuid={self.uuid}, L2_cache_size={preset.L2_cache_size >> 20}MB)"
        )
