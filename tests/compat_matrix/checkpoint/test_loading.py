"""What is loaded is what was saved: converted names, shards, late buffers, extra state, and files that don't fit."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import Trainer

from looptrainer import LoopTrainer
from looptrainer._checkpoint import files
from tests.harness import stock, stored
from tests.harness.architectures import padded, rows_for, tiny
from tests.harness.case import isolated
from tests.harness.oracle import flat
from tests.harness.runs import SAVING, Steps, assert_resumes_exactly, crashed, given, resumed, same_weights, scored
from tests.harness.sessions import fed, opened
from tests.harness.tasks import SIZES, Regressor

FORMATS = Path(__file__).parents[2] / "formats"
SHORT = SAVING.but(max_steps=4)


def llava():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **vision},
        text_config={"model_type": "llama", **SIZES, "vocab_size": 64, "use_cache": False},
        image_token_index=63,
    )
    torch.manual_seed(0)
    return transformers.LlavaForConditionalGeneration(config)


def with_value_head(model):
    model.value_head = torch.nn.Linear(2, 1)
    return model


def reloaded(model):
    """A model from `from_pretrained` remembers its own conversions."""
    model.save_pretrained("published")
    return type(model).from_pretrained("published")


def mixtral():
    return tiny("mixtral", use_cache=False, num_local_experts=11)  # Expert 10 must not sort before 2.


CONVERTED = {
    "experts": pytest.param(mixtral, marks=stock.needs("4.43", "Mixtral in these tests")),
    "experts, published": pytest.param(lambda: reloaded(mixtral()), marks=stock.needs("4.43", "Mixtral")),
    "experts and a head": pytest.param(lambda: with_value_head(mixtral()), marks=stock.needs("4.43", "Mixtral")),
    "multimodal": pytest.param(llava, marks=stock.needs("4.52", "renamed multimodal weights")),
    "a renamed head": lambda: tiny("gpt_neox", use_cache=False),
}


def converted(build):
    case = SHORT.but(wrap=lambda _: build(), learning_rate=0.05)
    rows = rows_for("causal")
    return given(case, train_dataset=lambda: rows, eval_dataset=lambda: rows[:2], data_collator=lambda: padded("right"))


EACH_CONVERSION = pytest.mark.parametrize("build", CONVERTED.values(), ids=CONVERTED)


@EACH_CONVERSION
@pytest.mark.parametrize("writer", [LoopTrainer, Trainer])
def test_a_resume_undoes_the_model_s_conversion(build, writer):
    uninterrupted = converted(build).train(writer)
    assert same_weights(resumed(converted(build).but(output_dir="again"), "out/checkpoint-2"), uninterrupted)


@EACH_CONVERSION
def test_so_does_loading_the_best_model(build):
    steps = Steps()
    trainer = given(scored(converted(build), [9, 1, 8, 7]), callbacks=lambda: [steps]).train(LoopTrainer)
    assert steps.held_by(trainer) == 2


@EACH_CONVERSION
def test_so_does_a_session(build):
    uninterrupted = converted(build).train(LoopTrainer)
    with isolated():
        session = opened(converted(build))
        session.load_weights("out/checkpoint-4")
    assert same_weights(session, uninterrupted)


@stock.needs("5.14", "the stored checkpoint's names")
@pytest.mark.parametrize("name", sorted(path.name for path in FORMATS.glob("experts-*")))
def test_stored_experts_are_loaded(name):
    uninterrupted = stored.experts().but(output_dir="whole").train(LoopTrainer)
    shutil.copytree(FORMATS / name, "out")
    torch.testing.assert_close(flat(resumed(stored.experts()).model), flat(uninterrupted.model), atol=1e-6, rtol=0)


@pytest.mark.parametrize("keeps_manifest", [True, False])
@pytest.mark.parametrize("build", [CONVERTED["experts"], CONVERTED["a renamed head"]])
def test_a_checkpoint_that_the_user_has_resharded(build, keeps_manifest):
    case, folder = converted(build), Path("out/checkpoint-2")
    uninterrupted = case.but(output_dir="whole").train(LoopTrainer)
    model = crashed(case, 2).model
    for path in folder.iterdir():
        if files.is_model(path.name) or (path.name == files.MANIFEST and not keeps_manifest):
            path.unlink()
    model.config.note = "The configuration is written again too."
    model.save_pretrained(folder, max_shard_size="9KB")
    shards = sorted(folder.glob("*-of-*"))
    assert len(shards) > 3
    assert same_weights(resumed(case.but(output_dir="again"), folder), uninterrupted)
    shards[1].unlink()
    with pytest.raises(ValueError, match=f"{shards[1].name} is missing"):
        resumed(case, folder)


def with_extra(name):
    def wrap(model):
        tensor = torch.ones(2)
        model.register_buffer("extra", tensor) if name == "buffer" else setattr(
            model, "extra", torch.nn.Parameter(tensor)
        )
        return model

    return wrap


@pytest.mark.parametrize("task", ["plain", "causal"])
@pytest.mark.parametrize("kind", ["buffer", "parameter"])
def test_a_tensor_without_a_place_or_without_a_value_is_an_error(task, kind):
    plain = SHORT.but(task=task)
    extended = plain.but(wrap=with_extra(kind))
    for saving, loading, words in [(plain, extended, "it lacks extra"), (extended, plain, "no place for extra")]:
        shutil.rmtree("out", ignore_errors=True)
        crashed(saving, 2)
        with pytest.raises(ValueError, match=f"checkpoint-2 doesn't fit the model: .*{words}"):
            resumed(loading)


def test_so_is_one_of_another_shape():
    def wider(model):
        model.layers[3] = torch.nn.Linear(16, 2)
        return model

    crashed(SHORT, 2)
    with pytest.raises(ValueError, match=r"another shape for layers\.3\.bias, layers\.3\.weight"):
        resumed(SHORT.but(wrap=wider))


def test_and_one_that_the_best_checkpoint_lacks():
    class Grows(LoopTrainer):
        def finalize(self, run):
            with_extra("parameter")(self.model)
            return super().finalize(run)

    with pytest.raises(ValueError, match="it lacks extra"):
        scored(SHORT, [9, 1, 8, 7]).train(Grows)


def test_tied_weights_are_saved_once_and_are_not_missing():
    assert_resumes_exactly(SHORT.but(task="seq2seq"))


def test_a_subclass_s_own_save_may_leave_frozen_weights_out():
    class OnlyTrained(LoopTrainer):
        def _save(self, output_dir=None, state_dict=None):
            trained = {name: each.detach() for name, each in self.model.named_parameters() if each.requires_grad}
            super()._save(output_dir, trained)

    case = SHORT.but(wrap=lambda model: (model.layers[0].requires_grad_(False), model)[1])
    uninterrupted = case.train(OnlyTrained)
    assert same_weights(
        case.but(drive=lambda trainer: trainer.train("out/checkpoint-2")).train(OnlyTrained), uninterrupted
    )


@stock.needs("4.43", "saving a compiled model")
def test_a_model_may_be_compiled_in_only_one_of_the_runs():
    uninterrupted = SHORT.train(LoopTrainer)
    path = Path("out/checkpoint-2/model.safetensors")
    save_file({f"_orig_mod.{name}": each for name, each in load_file(path).items()}, path)
    path.with_name(files.MANIFEST).unlink()
    assert same_weights(resumed(SHORT, "out/checkpoint-2"), uninterrupted)


class Centred(Regressor):
    """Makes a buffer on its `when`th training batch, and keeps a count as extra state."""

    def __init__(self, placeholder=None, when=1):
        super().__init__(dropout=0.0)
        self.register_buffer("centre", placeholder)
        self.count, self.when = 0, when

    def forward(self, x, labels):
        self.count += self.training
        if self.count >= self.when and (self.centre is None or not len(self.centre)):
            self.centre = x.mean(0)
        made = self.centre is not None and len(self.centre)
        return super().forward((x - self.centre if made else x) + self.count / 10, labels)

    def get_extra_state(self):
        return torch.tensor(self.count)

    def set_extra_state(self, state):
        self.count = int(state)


@pytest.mark.parametrize("placeholder", [None, torch.empty(0)], ids=["None", "empty"])
def test_a_late_buffer_and_extra_state_come_back(placeholder):
    assert_resumes_exactly(SHORT.but(wrap=lambda _: Centred(placeholder)))


def test_the_best_model_may_be_from_before_a_buffer_was_made():
    model = scored(SHORT.but(wrap=lambda _: Centred(when=3)), [9, 1, 8, 7]).train(LoopTrainer).model
    assert (model.centre, model.count) == (None, 2)


class CentredWithNotes(Centred):
    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_they_come_back_in_a_session_too():
    case, rows = SAVING.but(wrap=lambda _: CentredWithNotes()), SAVING.data()
    with isolated():
        first = fed(opened(case), [rows[:4]])
        first.save_state("state")
        second = opened(case.but(seed=9))
        second.load_state("state")
        assert same_weights(fed(first, [rows[4:8]]), fed(second, [rows[4:8]]))
        with pytest.raises(ValueError, match="no place for _extra_state, centre"):
            opened(SAVING).load_weights("state")


def test_a_session_refuses_a_published_model_with_tensors_to_spare():
    with_value_head(SAVING.but(task="causal").model()).save_pretrained("published")
    assert "architectures" in json.loads(Path("published/config.json").read_text())
    with isolated(), pytest.raises(ValueError, match=r"no place for value_head\.bias"):
        opened(SAVING.but(task="causal")).load_weights("published")


def test_a_trained_parameter_outside_the_model_needs_its_place():
    def with_outside(size):
        def optimizers(model):
            return {
                "optimizers": (torch.optim.SGD([*model.parameters(), torch.zeros(size, requires_grad=True)], 0.1), None)
            }

        return SHORT.but(extras=optimizers)

    crashed(with_outside(2), 2)
    with pytest.raises(ValueError, match=r"outside the model with the shapes \[\[2\]\], and this one has \[\[3\]\]"):
        resumed(with_outside(3))
