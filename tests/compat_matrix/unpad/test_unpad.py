"""The unpadded path together with the rest of the loop."""

import copy

import pytest
import torch
from sam import Sam
from torch.utils._python_dispatch import TorchDispatchMode

from looptrainer import LoopTrainer
from tests.harness import stock
from tests.harness.architectures import messages, one_update, path_of, rows_for, tiny
from tests.harness.case import Case, looping
from tests.harness.differential import observe
from tests.harness.oracle import ACROSS, error, flat, plain_loop, sgd_case
from tests.harness.peers import TrlCase
from tests.harness.ranks import on_two_ranks
from tests.harness.runs import assert_resumes_exactly, given, resumed
from tests.harness.tasks import TASKS, collate

pytestmark = pytest.mark.usefixtures("_small_pieces")
UNPAD = looping(unpad=True)
CASE = sgd_case("causal")
FLAT = "flat" if stock.since("4.53") else "trimmed"
COUNTED = {"include_num_input_tokens_seen": True} if stock.since("4.36") else {}


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def watched(shapes):
    def wrap(model):
        def note(module, args, output):
            shapes.extend([args[0].shape] * module.training)

        model.get_input_embeddings().register_forward_hook(note)
        return model

    return wrap


def test_fewer_tokens_are_run_and_no_piece_is_larger_than_a_micro_batch():
    before, after = [], []
    CASE.but(wrap=watched(before), max_steps=1).train(LoopTrainer)
    CASE.but(wrap=watched(after), max_steps=1).train(UNPAD)
    assert max(shape.numel() for shape in after) <= max(shape.numel() for shape in before)
    assert sum(shape.numel() for shape in after) < sum(shape.numel() for shape in before)
    if FLAT == "flat":
        assert sum(shape.numel() for shape in after) == sum(len(row["input_ids"]) for row in CASE.data()[:12])


@stock.needs("4.51", "a label count and a torch that dispatch modes can follow")
def test_the_full_logits_never_exist(monkeypatch):
    monkeypatch.setattr("looptrainer._unpad.head._LOGITS_AT_ONCE", {"cpu": 67 * 5})
    most = []

    class Logits(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.shape[-1:] == (67,) and result.shape[0] != 32 and model.training:
                most.append(result.numel() // 67)
            return result

    class Watching(UNPAD):
        def compute_gradients(self, run, window):
            nonlocal model
            model = self.model
            with Logits():
                return super().compute_gradients(run, window)

    model = tiny("llama", vocab_size=67)
    one_update(Watching, model, rows_for("causal"))
    assert max(most) == 5


def test_callbacks_counts_and_generators_are_as_without_it():
    case = CASE.but(**COUNTED, eval_strategy="epoch")
    plain, ours = observe(case, LoopTrainer), observe(case, UNPAD)
    assert ours.events == plain.events
    for key in ("num_input_tokens_seen", "total_flos", "epoch", "padding_share"):
        assert ours.logged(key) == plain.logged(key)
    for aspect in ("generator", "afterwards"):
        assert ours.observed[aspect] == plain.observed[aspect]
    assert ours.logged("eval_loss") == pytest.approx(plain.logged("eval_loss"), rel=1e-5)
    assert ours.trainer.model.config.to_dict() == plain.trainer.model.config.to_dict()
    assert not any("forward" in vars(module) for module in ours.trainer.model.modules())


def test_the_evaluation_loss_takes_the_short_way_and_predictions_stay_whole():
    def scores(base):
        results = []

        def drive(trainer):
            def note(module, args, output):
                results.append(args[0].shape[0])

            trainer.model.get_input_embeddings().register_forward_hook(note)
            results.append(trainer.evaluate()["eval_loss"])
            results.append(trainer.predict(trainer.eval_dataset).predictions)

        CASE.but(drive=drive).train(base)
        return results[-4:]

    (_, loss, _, logits), (rows, own_loss, _, own_logits) = scores(LoopTrainer), scores(UNPAD)
    assert own_loss == pytest.approx(loss, rel=1e-5)
    assert (own_logits == logits).all()
    assert rows == 1 if FLAT == "flat" else rows < 5


def test_pieces_of_one_micro_batch_are_no_correction_of_trainer(caplog):
    shapes = []
    case = sgd_case("classifier", gradient_accumulation_steps=1, per_device_train_batch_size=24, max_steps=1)
    case.but(wrap=watched(shapes)).train(UNPAD)
    assert len(shapes) > 1
    assert "corrected the gradient" not in caplog.text


def test_sam_and_window_loss():
    losses = []

    class Noting(Sam):
        def run_step(self, run, window):
            losses.append(self.window_loss(run, window).item())
            super().run_step(run, window)

    with messages() as said:
        assert error(CASE, CASE.train(looping(Noting, unpad=True)).model, CASE.train(Noting).model) < 1e-4
    assert losses[:6] == pytest.approx(losses[6:], rel=1e-5)
    assert path_of(said) == FLAT


def test_a_replay_has_the_same_dropout_and_follows_a_changed_batch():
    class Again(UNPAD):
        def gradient(self, run, window):
            self.zero_gradients(run)
            super().compute_gradients(run, window)
            return torch.cat([parameter.grad.flatten() for parameter in self.model.parameters()])

        def compute_gradients(self, run, window):
            first = self.gradient(run, window)
            assert torch.equal(self.gradient(run, window), first)
            window.batches[0]["labels"][0, 3] = 1 + window.batches[0]["labels"][0, 3] % 5
            assert not torch.equal(self.gradient(run, window), first)
            return torch.zeros(())

    assert Case("causal").but(max_steps=2).train(Again).state.global_step == 2


def test_resumes_exactly_with_dropout():
    assert_resumes_exactly(Case("causal").but(save_strategy="steps", save_steps=2), UNPAD)


def lopsided(odd_one=False):
    """One process gets the long rows, and so needs more pieces."""
    rows = TASKS["causal"].rows(48)
    for index, row in enumerate(rows):
        if index // 4 % 2:
            rows[index] = {key: values[:4] * (1 + 2 * (index % 4 == 0)) for key, values in row.items()}

    def collator(rows):
        batch = collate(rows)
        if odd_one and torch.distributed.get_rank():
            batch["attention_mask"][0, 1] = 0
        return batch

    return given(CASE.but(**ACROSS, **COUNTED), train_dataset=lambda: rows, data_collator=lambda: collator)


@pytest.mark.parametrize("odd_one", [False, True])
def test_two_processes_run_as_many_pieces(odd_one):
    def work(rank):
        shapes, case = [], lopsided(odd_one).but(ddp_find_unused_parameters=odd_one)
        ours = case.but(wrap=watched(shapes), eval_strategy="epoch").train(UNPAD)
        plain = case.but(eval_strategy="epoch").train(LoopTrainer)
        for key in ("loss", "eval_loss", "padding_share", "num_input_tokens_seen"):
            assert logged(ours, key) == pytest.approx(logged(plain, key), abs=2e-4)
        return len(shapes), flat(ours.model), error(case, ours.model, plain.model)

    first, second = on_two_ranks(work)
    assert first[0] == second[0]
    assert torch.equal(first[1], second[1])
    assert first[2] < 1e-4


def test_trl_s_sft_trainer():
    case = TrlCase(options={**CASE.options, "eval_strategy": "epoch"}, dropout=0.0)
    plain = case.train(LoopTrainer)
    with messages() as said:
        ours = case.train(UNPAD)
    assert error(case, ours.model, plain.model) < 1e-4
    assert path_of(said) == FLAT
    assert logged(ours, "num_tokens") == logged(plain, "num_tokens")
    for key in ("loss", "eval_loss", "eval_mean_token_accuracy"):
        assert logged(ours, key) == pytest.approx(logged(plain, key), abs=2e-4)


def changing(change):
    def collator(rows):
        batch = collate(rows)
        return {**batch, **change(batch)}

    return given(CASE, data_collator=lambda: collator)


FALLBACKS = {
    "Regressor has no backbone": (sgd_case("plain"), LoopTrainer, "plain"),
    "padding has labels": (changing(lambda batch: {"labels": batch["input_ids"]}), LoopTrainer, "padded"),
    "one run of ones": (
        changing(lambda batch: {"attention_mask": batch["attention_mask"].index_fill(1, torch.tensor(1), 0)}),
        LoopTrainer,
        "padded",
    ),
}
if stock.since("4.35"):
    FALLBACKS["NEFTune"] = CASE.but(neftune_noise_alpha=5.0), LoopTrainer, "padded"


@pytest.mark.parametrize("reason", FALLBACKS)
def test_what_is_not_exact_is_not_done_and_the_reason_is_given(reason):
    case, base, way = FALLBACKS[reason]
    case = case.but(max_steps=2)
    with messages() as said:
        ours = case.train(looping(base, unpad=True))
    assert error(case, ours.model, case.train(base).model) <= (0 if way == "plain" else 1e-5)
    assert len(said) == 1
    assert reason in said[0]
    assert path_of(said) == way


def test_an_encoder_decoder_is_right():
    case = sgd_case("seq2seq")
    assert error(case, case.train(UNPAD).model, plain_loop(case)[0]) < 1e-4


def test_a_lack_of_memory_still_splits_the_window():
    def wrap(model):
        def refuse(module, args, output):
            if module.training and args[0].numel() > 14:
                raise RuntimeError("CUDA out of memory.")

        model.get_input_embeddings().register_forward_hook(refuse)
        return model

    trainer = CASE.but(wrap=wrap).train(looping(unpad=True, split_on_oom=True))
    assert error(CASE, trainer.model, plain_loop(CASE)[0]) < 1e-4


def test_the_users_batches_are_left_alone():
    class Checking(UNPAD):
        def compute_gradients(self, run, window):
            before = copy.deepcopy(window.batches)
            loss = super().compute_gradients(run, window)
            for batch, old in zip(window.batches, before, strict=True):
                assert batch.keys() == old.keys()
                assert all(torch.equal(batch[key], old[key]) for key in old)
            return loss

    assert one_update(Checking, tiny("llama"), rows_for("causal", first_label=True))[0].any()


@stock.needs("4.36", "include_num_input_tokens_seen")
def test_real_tokens_and_padding_are_logged_where_tokens_are_counted():
    case = CASE.but(**COUNTED, save_strategy="steps", save_steps=2)
    trainer = case.train(LoopTrainer)
    summary, real = trainer.state.log_history[-1], 2 * sum(len(row["input_ids"]) for row in case.data())
    assert summary["padding_share"] == pytest.approx(1 - real / trainer.state.num_input_tokens_seen)
    assert 0 < summary["real_tokens_per_second"] <= real / summary["train_runtime"] * 1.5
    assert len(logged(trainer, "padding_share")) == len(trainer.state.log_history)
    assert logged(resumed(case, "out/checkpoint-2"), "padding_share") == logged(trainer, "padding_share")
    assert not logged(CASE.train(UNPAD), "padding_share")
