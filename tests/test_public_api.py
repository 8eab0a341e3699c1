"""What programs may rely on. A line of public_api.txt is never removed; a signature may gain optional parameters."""

import argparse
import dataclasses
import inspect
import re
from unittest import mock

import pytest

import looptrainer
from looptrainer import cli, finetune, launch
from looptrainer.launch import _checks, _schedule
from tools.cells import ROOT

PACKAGES = looptrainer, finetune, launch


def call(function):
    signature = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return str(inspect.Signature(plain))


def members(name, kind):
    if dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            default = "" if field.default is dataclasses.MISSING else f" = {field.default!r}"
            yield f"{name}.{field.name}{default}"
        yield f"{name}({', '.join(field.name for field in dataclasses.fields(kind) if not field.kw_only)})"
        return
    yield name + call(kind.__init__)
    inherited = dir(kind.__base__)  # whose signatures are the installed release's
    for key in vars(kind):
        if (key[0] != "_" and key not in inherited) or key in ("__enter__", "__exit__"):
            yield f"{name}.{key}" + (call(getattr(kind, key)) if inspect.isroutine(getattr(kind, key)) else "")


def flags():
    class Built(Exception):
        pass

    def stop(parser, *arguments):
        raise Built(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop), pytest.raises(Built) as caught:
        cli.main([])
    (top,) = caught.value.args
    (commands,) = [action.choices for action in top._actions if action.choices]
    for name, parser in {"looptrainer": top, **{f"looptrainer {k}": v for k, v in commands.items()}}.items():
        for action in parser._actions:
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            yield from (f"{name} {flag}{choices}" for flag in action.option_strings or [action.metavar])


def surface():
    for package in PACKAGES:
        for key in package.__all__:
            name, found = f"{package.__name__}.{key}", getattr(package, key)
            yield from members(name, found) if inspect.isclass(found) else [name + call(found)]
    yield from flags()
    yield from (f"config {key}" for key in _checks.KEYS)
    yield from (f"config warmup.{field.name}" for field in dataclasses.fields(_schedule.Warmup))
    yield from (f"config ${{plan:{name}}}" for name in _schedule.PLAN)
    yield from (f"config scheduler is given {name}" for name in _schedule.FILLED)


def test_nothing_is_gone_or_new_by_accident():
    pinned, found = set((ROOT / "tests" / "public_api.txt").read_text().splitlines()), set(surface())
    assert sorted(pinned - found) == [], "Programs rely on these."
    assert sorted(found - pinned) == [], "Make these private, or add them to public_api.txt for good."


def test_every_name_is_in_the_reference():
    shown = re.findall(r"^::: (\S+)$", (ROOT / "docs" / "api.md").read_text(), flags=re.M)
    assert sorted(shown) == sorted(f"{package.__name__}.{key}" for package in PACKAGES for key in package.__all__)


@pytest.mark.parametrize(
    ("names", "pages"),
    [
        ([field.name for field in dataclasses.fields(looptrainer.LoopOptions)], "options.md"),
        ([field.name for field in dataclasses.fields(finetune.FinetuneConfig)], "finetune*.md"),
        ([*_checks.KEYS, *_schedule.FILLED], "launch.md"),
    ],
)
def test_every_key_is_in_the_docs(names, pages):
    text = "".join(path.read_text() for path in (ROOT / "docs").glob(pages))
    assert [name for name in names if f"`{name}`" not in text] == []
