"""The device that the tests train on. LOOPTRAINER_TEST_DEVICE is "cuda", "sim" or, by default, "cpu"."""

import os

import pytest
import torch

DEVICE = os.environ.get("LOOPTRAINER_TEST_DEVICE", "cpu")

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")
needs_half_precision = pytest.mark.skipif(DEVICE == "sim", reason="the simulated device has no half precision")
needs_scaler = pytest.mark.skipif(
    DEVICE == "sim" or not hasattr(torch.amp, "GradScaler"), reason="a scaler on the CPU: from torch 2.3"
)


def in_fp16(case, **settings):
    """`case` in fp16, with these settings for the scaler. On a CPU it gets what accelerate sets up on a GPU."""

    def subclass(base):
        class InFp16(case.subclass(base)):
            def __init__(self, **arguments):
                super().__init__(**arguments)
                self.accelerator.native_amp, self.accelerator.state._mixed_precision = True, "fp16"
                self.accelerator.scaler = torch.amp.GradScaler(DEVICE, **settings)

        return InFp16

    return case.but(fp16=True, subclass=subclass)
