"""What libraries do on a GPU, or with several, played on the CPU."""

import functools
from types import SimpleNamespace

import pytest
import torch
from transformers import Trainer

from looptrainer import LoopTrainer
from looptrainer._utils import codec, distributed, rng
from tests.harness import stock
from tests.harness.case import Case, isolated, looping
from tests.harness.oracle import flat, sgd_case
from tests.harness.runs import SAVING, assert_resumes_exactly
from tests.harness.sessions import calls_of, fed, opened


class Rewritten(LoopTrainer):
    def compute_gradients(self, run, window):
        return sum([self.training_step(run.model, batch) for batch in window.batches])


@pytest.mark.parametrize("base", [LoopTrainer, Rewritten])
@pytest.mark.parametrize("task", ["plain", "causal"])
def test_a_loss_that_a_cuda_graph_overwrites_is_logged_right(task, base):
    memory = torch.zeros(())

    class InOnePlace(torch.autograd.Function):
        forward = staticmethod(lambda context, loss: memory.data.copy_(loss).data)
        backward = staticmethod(lambda context, gradient: gradient)

    def reusing(model):
        model.register_forward_hook(
            lambda _, args, outputs: outputs.__setitem__("loss", InOnePlace.apply(outputs["loss"]))
        )
        return model

    case = sgd_case(task, rows=24)
    ours, plain = (each.train(base).state.log_history[-1]["train_loss"] for each in (case.but(wrap=reusing), case))
    assert ours == pytest.approx(plain)


def test_a_model_that_swaps_kernels_in_eval_gets_them_back():
    seen = set()

    def swapping(model):
        def train(mode=True):
            model.kernels = "training" if mode else "inference"
            return torch.nn.Module.train(model, mode)

        model.train = train
        model.register_forward_hook(lambda *_: seen.add((torch.is_grad_enabled(), model.kernels)))
        return model

    class LooksFirst(LoopTrainer):
        def compute_gradients(self, run, window):
            self.window_loss(run, window)
            return sum(self.backward(run.model(**batch)["loss"], batch) for batch in window.batches)

    Case(wrap=swapping).train(LooksFirst)
    assert seen == {(False, "inference"), (True, "training")}


def test_a_fused_update_that_runs_out_of_memory_halfway_is_not_made_again():
    class Fused(torch.optim.SGD):
        def step(self, closure=None):
            first = self.param_groups[0]["params"][0]
            first.data -= first.grad  # As in a fused kernel, the weight's version doesn't change.
            raise RuntimeError("CUDA out of memory.")

    case = Case(extras=lambda model: {"optimizers": (Fused(model.parameters(), lr=0.1), None)})
    with pytest.raises(RuntimeError, match="Memory ran out after step 0, outside of the forward and backward"):
        case.but(auto_find_batch_size=True).train(LoopTrainer)


@stock.needs("5.3", "Trainer's private phases")
def test_a_patch_of_trainer_s_class_is_not_skipped(monkeypatch):
    plain, calls = Trainer._run_epoch, []
    patched = functools.wraps(plain)(lambda *args, **kwargs: calls.append(1) or plain(*args, **kwargs))
    monkeypatch.setattr(Trainer, "_run_epoch", patched)
    with pytest.warns(UserWarning, match=r"a library has patched Trainer\._run_epoch"):
        Case().train(LoopTrainer)
    assert len(calls) == 2
    with pytest.raises(RuntimeError, match="would skip its own loop_options"):
        Case().train(looping(unpad=True))


@pytest.fixture
def noisy(monkeypatch):
    """A trainer whose loss draws on two devices, of a kind that Trainer has no code for."""
    generators = [torch.Generator(), torch.Generator()]
    kind = SimpleNamespace(
        device_count=lambda: 2,
        get_rng_state=lambda device: generators[device.index].get_state(),
        set_rng_state=lambda state, device: generators[device.index].set_state(state),
    )
    with_generators = rng._with_generators
    monkeypatch.setattr(torch, "ve", kind, raising=False)
    monkeypatch.setattr(rng, "_with_generators", lambda device: with_generators(torch.device("ve", 1)))

    class Noisy(LoopTrainer):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            for seed, generator in enumerate(generators):
                generator.manual_seed(seed)

        def extra_losses(self, inputs, outputs):
            return {"noise": outputs["logits"].mean() * sum(torch.rand((), generator=g) for g in generators)}

    return Noisy


def test_the_generator_of_each_device_is_saved(noisy):
    assert_resumes_exactly(SAVING, noisy, steps=[2, 8])


def test_and_replayed(noisy):
    class Twice(noisy):
        def compute_gradients(self, run, window):
            super().compute_gradients(run, window)
            self.zero_gradients(run)
            return super().compute_gradients(run, window)

    assert torch.equal(flat(Case().train(Twice).model), flat(Case().train(noisy).model))


def test_and_left_alone_by_an_evaluation(noisy):
    evaluating = Case().but(eval_strategy="steps", eval_steps=1)
    assert torch.equal(flat(evaluating.train(noisy).model), flat(Case().train(noisy).model))


def test_and_kept_by_a_session(noisy):
    calls = calls_of(Case())
    with isolated():
        first, second = fed(opened(Case(), noisy), calls[:1]), opened(Case(), noisy)
        first.save_state("state")
        second.load_state("state")
        assert torch.equal(flat(fed(first, calls[1:]).model), flat(fed(second, calls[1:]).model))


@pytest.mark.parametrize(
    ("saved_on", "count", "loaded_on"),
    [([0, 1, 1], 2, [0, 1, 1]), ([0, 1, 2], 2, [0, 1, 0]), ([3, 3, 3], 4, [0, 0, 0])],
    ids=["spread", "with fewer devices", "by another process"],
)
def test_saved_state_goes_back_to_its_devices(tmp_path, monkeypatch, saved_on, count, loaded_on):
    class Placed(torch.Tensor):
        number = 0
        device = property(lambda self: torch.device("ve", self.number))
        detach = lambda self: torch.zeros(1)  # noqa: E731

    def placed(index):
        tensor = torch.zeros(1).as_subclass(Placed)
        tensor.number = index
        return tensor

    codec.write(tmp_path / "state", {"section": {"average": list(map(placed, saved_on))}})
    monkeypatch.setattr(torch, "ve", SimpleNamespace(device_count=lambda: count), raising=False)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device, copy: device)
    found = codec.read(tmp_path / "state", "section", torch.device("ve", 0))
    assert [device.index for device in found["average"]] == loaded_on


def test_objects_are_exchanged_on_the_process_s_own_device(monkeypatch):
    """A thread starts on device 0, whichever the process uses."""
    current, used = [0], []

    class Select:
        def __init__(self, device):
            self.index = device.index

        def __enter__(self):
            current.append(self.index)

        def __exit__(self, *error):
            current.pop()

    monkeypatch.setattr(torch, "ve", SimpleNamespace(device=Select), raising=False)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "all_gather_object", lambda *_: used.append(current[-1]))
    distributed.Collectives(SimpleNamespace(device=torch.device("ve", 3), num_processes=4)).gather("a value")
    assert used == [3]
