"""The format of looptrainer_state.safetensors."""

import math
import pickle
import random
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from looptrainer._checkpoint.registry import Registry
from looptrainer._utils import codec

CPU = torch.device("cpu")
FILE = Path("state.safetensors")
MATRIX = torch.arange(6.0).reshape(2, 3)
STATE = {
    "scalars": [None, True, 2**70, 0.1, -math.inf, "tensor", b"\x00"],
    "tensors": (MATRIX, MATRIX.T, torch.ones((), dtype=torch.bfloat16), torch.empty(0)),
    "numpy": [np.arange(4, dtype=np.uint32).reshape(2, 2), np.float64(0.5), np.array(1)],
    "keys": {1: "a", (2, "b"): {"tuple": [3]}},
    "others": [Counter([1, 1]), {4}, frozenset([5]), deque([6], maxlen=2)],
}


def test_round_trip():
    codec.write(FILE, {"registered": STATE, "generator": random.getstate()})
    assert repr(codec.read(FILE, "registered", CPU)) == repr(STATE)
    assert codec.read(FILE, "generator", CPU) == random.getstate()
    assert codec.read(FILE, "absent", CPU) is None


@pytest.mark.parametrize("version", range(1, int(codec.FORMAT) + 1))
def test_each_format_still_opens(version):
    path = Path(__file__).with_name("formats") / f"state-{version}.safetensors"
    assert repr(codec.read(path, "registered", CPU)) == repr(STATE)


def test_a_newer_format_is_refused():
    save_file({}, str(FILE), metadata={"looptrainer_format": "99"})
    with pytest.raises(ValueError, match=r"has format 99.*Upgrade looptrainer"):
        codec.read(FILE, "registered", CPU)


def test_a_pickle_is_never_opened():
    class Trap:
        def __reduce__(self):
            return Path("sprung").touch, ()

    FILE.write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ValueError, match="is damaged"):
        codec.read(FILE, "registered", CPU)
    assert not Path("sprung").exists()


class Holder:
    def state_dict(self):
        return {"parts": [1, object()]}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("name", "obj", "message"),
    [
        ("mine", Holder(), r"'mine'\['parts'\]\[1\] is a object, which can't be saved without pickle"),
        ("mine", [1], r"needs state_dict\(\)"),
        (Holder(), "mine", "takes a name and then the object"),
    ],
)
def test_refused_when_registered(name, obj, message):
    with pytest.raises(TypeError, match=message):
        Registry().register(name, obj)


def test_state_that_does_not_fit_is_named():
    registry = Registry()
    registry.register("head", torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="state for 'head' doesn't fit"):
        registry.restore({"head": torch.nn.Linear(3, 3).state_dict()}, pytest.fail)
