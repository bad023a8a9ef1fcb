"""Pallas's GPU interpreter, with two repairs to its race detector. Both reach into JAX's private modules."""

from contextlib import contextmanager

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu


@contextmanager
def interpreted():
    """Kernels run on the CPU inside. Once it ends, the list that it gave holds the detectors that found a race."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter runs warp-specialised kernels from JAX 0.12")
    if jax.default_backend() != "cpu":
        pytest.skip("the interpreter's tests run on the CPU")
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, shared_memory

    detectors, races = [], []
    registers = shared_memory.get_memory_space_idx(plgpu.REGS)

    class Detector(gpu_callbacks.GPURaceDetectionState):
        def __init__(self, **options):
            super().__init__(**options)
            self.products = plain_detector(**options)
            detectors.extend([self, self.products])

        def check_write(self, thread, clock, buffer, *rest, **options):
            # Registers are private, but their names recur in each thread block, which JAX takes for a race.
            if buffer.memory_space_id != registers:
                super().check_write(thread, clock, buffer, *rest, **options)

    # JAX does not count what wgmma reads. A second detector compares those reads with the copies into shared memory.
    def wgmma(**call):
        memory, thread = gpu_callbacks._get_shared_memory(), call["thread"]
        for operand in "b" if call["a_is_value"] else "ab":
            buffer = gpu_callbacks.HostAllocationKey.from_array(call[f"{operand}_allocation_key_as_array"])
            access = memory.access(buffer, jax.tree.map(int, call[f"{operand}_transforms"]))
            clock = memory.incr_clock(thread).generic_clock
            gpu_callbacks.get_races().products.check_read(thread, clock, buffer, access, call["source_info"])
        return plain_wgmma(**call)

    class Copy(gpu_callbacks.AsyncCopyGmemToSmemTask):
        def post_read(self, *arguments):
            super().post_read(*arguments)
            write = (self.clock.generic_clock.copy(), self.dst_allocation_key, self.dst_access, self.source_info)
            gpu_callbacks.get_races().products.check_write(self.thread, *write)

    plain_detector, plain_wgmma = gpu_callbacks.GPURaceDetectionState, gpu_callbacks.wgmma
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu_callbacks, "GPURaceDetectionState", Detector)
        patch.setattr(gpu_callbacks, "wgmma", wgmma)
        patch.setattr(gpu_callbacks, "AsyncCopyGmemToSmemTask", Copy)
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True, on_race="warn")):
            yield races
    assert detectors, "no kernel was interpreted"
    races.extend(detector for detector in detectors if detector.races_found)
