from transformers import TrainerCallback


def at(event, step, **flags):
    """A callback that sets control flags at `event`, the first time that `step` updates are done."""

    def handler(self, args, state, control, **kwargs):
        if state.global_step == step and not self.done:
            self.done = True
            vars(control).update(flags)

    return type("At", (TrainerCallback,), {event: handler, "done": False})()


class Crash(Exception):
    pass


class CrashAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise Crash


def calling(event, step, action):
    """A callback that calls `action()` at each `event` when `step` updates are done."""

    def handler(self, args, state, control, **kwargs):
        if state.global_step == step:
            action()

    return type("Calling", (TrainerCallback,), {event: handler})()
