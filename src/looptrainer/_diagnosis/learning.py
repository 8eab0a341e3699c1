"""Check that the parameters which are meant to learn do, and no others."""

from __future__ import annotations

from looptrainer._diagnosis.report import NotChecked, Outcome, listed
from looptrainer._diagnosis.steps import STEPS, Observed

# An expert may get no token in a few steps. Early releases of PEFT leave a module trainable that a copy stands in for.
_MAY_BE_UNUSED = "expert", ".original_module."


def check_learning(run: Observed) -> Outcome:
    if bad := next(filter(None, run.skipped), None):
        problem = (
            f"The gradient of {listed(bad)} was NaN or infinite. Check the data and the loss; "
            "train() logs the rows and the module where that begins."
        )
        return Outcome(f"{len(run.skipped)} of {STEPS} updates were skipped.", [problem])
    if len(run.skipped) == STEPS:
        raise NotChecked(f"optimizer_step made no update in {STEPS} steps.")
    still = [path for path in (*run.in_model, *sorted(run.trainable - set(run.in_model))) if path not in run.moved]
    meant = [path for path in still if path in run.trainable and not any(each in path for each in _MAY_BE_UNUSED)]
    expected, problems = {*run.in_model, *run.optimized}, []
    if unused := [path for path in meant if path not in run.with_gradient and path in expected]:
        problems.append(
            f"No gradient reached {listed(unused)}, which is trainable. Look for a detach(), a no_grad or an output "
            "that the loss doesn't use. If it is not meant to learn, freeze it with requires_grad_(False)."
        )
    if left_out := [path for path in meant if path in run.with_gradient and path not in run.optimized]:
        problems.append(
            f"No optimizer has {listed(left_out)}, which gets a gradient and never changes. Add it to the optimizer, "
            "or make it a part of the model. If it is not meant to learn, freeze it with requires_grad_(False)."
        )
    if changed := [path for path in run.in_model if path in run.frozen & run.moved]:
        problems.append(
            f"{listed(changed)} is frozen, but changed. Look for code that writes to every parameter, and skip those "
            "without requires_grad. Keep an average of the weights outside the model, and register_state() it."
        )
    if run.moved and (idle := next((paths for paths in run.by_optimizer if paths.isdisjoint(run.moved)), None)):
        problems.append(
            f"The optimizer of {listed(sorted(idle))} changed nothing in {STEPS} steps. Unless it is meant to step "
            "less often, call its step() in optimizer_step, and check its learning rate."
        )
    if not problems and run.with_gradient and not run.has_nonzero_gradient:
        problems.append(
            "Every gradient was zero. Check that the batches have labels, and that the loss depends on them. "
            "In RL, the rewards of a prompt's answers must differ."
        )
    elif not problems and not run.moved:
        problems.append(
            f"No weight changed in {STEPS} steps. Check the learning rate, and that optimizer_step steps the optimizer."
        )
    moved, frozen = len(run.moved & run.trainable), len(run.frozen)
    summary = f"{moved} of {len(run.trainable)} trainable tensors moved in {STEPS} steps; {frozen} are frozen."
    if meant and not problems:
        summary += f" {listed(meant)} stayed still: in half precision or a long warm-up, small updates round to zero."
    return Outcome(summary, problems)
