"""Whatever a row holds is trained as it is meant, is reported as left out, or is refused with the option to give."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest

from tests.harness import jobs
from tests.harness.jobs import dry_run, jsonl, refusal

CALLS = "{% for call in turn.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"
WITH_TOOLS = "{{ tools | tojson if tools else '' }}" + jobs.CHAT.replace(
    "{{ turn.content }}", "{{ turn.content }}" + CALLS
)
FUNCTION = {"name": "weather", "parameters": {"unit": {"default": None}}}
CALL = {"name": "weather", "arguments": {"city": "Oslo", "unit": None}}


def user(content="Q", **more):
    return {"role": "user", "content": content, **more}


def assistant(content="A", **more):
    return {"role": "assistant", "content": content, **more}


def read(model, row, *options):
    """Each turn as `role: content`, with a star if it is trained."""
    data = row if isinstance(row, str) else jsonl([row])
    (example,) = dry_run(model, data, *options)["examples"]
    turns = re.findall(r"(?s)<\|start\|>(\w+)\n(.*?)<\|end\|>", example["text"])
    assert all(text.endswith("<|end|>") for text in example["trained"])
    return [
        f"{'*' * (role == 'assistant' and text + '<|end|>' in example['trained'])}{role}: {text}"
        for role, text in turns
    ]


def template(source):
    Path("t.jinja").write_text(source)
    return "--chat-template", "t.jinja"


PAIR = ["user: Q", "*assistant: A"]
CORRECTED = ["user: Q", "assistant: bad", "user: No", "*assistant: A"]
HONOURED = {
    "turns in a prompt": ({"prompt": [user(), assistant("bad"), user("No")], "completion": [assistant()]}, CORRECTED),
    "turns in a prompt, and a text": ({"prompt": [user(), assistant("bad"), user("No")], "answer": "A"}, CORRECTED),
    "a history of pairs": ({"instruction": "No", "output": "A", "history": [["Q", "bad"]]}, CORRECTED),
    "a history of turns": ({"query": "No", "response": "A", "history": [user(), assistant("bad")]}, CORRECTED),
    "an instruction and a question": ({"instruction": "I", "question": "Q", "answer": "A"}, ["user: I\n\nQ", PAIR[1]]),
    "a prompt and a question": ({"prompt": "P", "question": "Q", "answer": "A"}, ["user: P\n\nQ", PAIR[1]]),
    "an input and a context": (
        {"instruction": "I", "input": "Q", "context": "C", "output": "A"},
        ["user: I\n\nQ\n\nC", PAIR[1]],
    ),
    "choices": ({"question": "Q", "choices": ["x", "y"], "answer": "A"}, ["user: Q\n\nA. x\nB. y", PAIR[1]]),
    "labelled choices": (
        {"question": "Q", "choices": {"label": ["1", "2"], "text": ["x", "y"]}, "answer": "2"},
        ["user: Q\n\n1. x\n2. y", "*assistant: 2"],
    ),
    "choices as NumPy prints them": (
        {"question": "Q", "choices": "['x' 'y'\n 'z']", "answer": "A"},
        ["user: Q\n\nA. x\nB. y\nC. z", PAIR[1]],
    ),
    "a context that is in a word": (
        {"question": "Party", "context": "art", "answer": "A"},
        ["user: Party\n\nart", PAIR[1]],
    ),
    "SQuAD in a cell": ({"question": "Q", "answers": "{'text': ['A'], 'answer_start': [0]}"}, PAIR),
    "a system turn": (
        {"systemInstruction": {"parts": [{"text": "S"}]}, "contents": [user(), assistant()]},
        ["system: S", *PAIR],
    ),
    "system parts": (
        {"system": [{"type": "text", "text": "S"}], "messages": [user(), assistant()]},
        ["system: S", *PAIR],
    ),
    "a text with a label": ({"text": "Q", "label": "A"}, PAIR),
    "a label by its name": ({"text": "Q", "label": 0, "label_text": "A"}, PAIR),
    "an object as the answer": ({"input": "Q", "output": {"é": [1, None]}}, [PAIR[0], '*assistant: {"é": [1, null]}']),
    "SQuAD": ({"question": "Q", "answers": {"text": ["A"], "answer_start": [0]}}, PAIR),
    "typed parts": (
        {"messages": [user([{"type": "input_text", "text": "Q"}]), assistant([{"type": "output_text", "text": "A"}])]},
        PAIR,
    ),
    "Gemini": ({"contents": [{"role": r, "parts": [{"text": t}]} for r, t in (("user", "Q"), ("model", "A"))]}, PAIR),
    "a prompt that repeats a turn": ({"prompt": "Q", "messages": [user(), assistant()]}, PAIR),
    "two system prompts": (
        {"system": "S", "messages": [{"role": "system", "content": "T"}, user(), assistant()]},
        ["system: S\n\nT", *PAIR],
    ),
}


@pytest.mark.parametrize("name", HONOURED)
def test_a_field_is_honoured(model, name):
    row, turns = HONOURED[name]
    assert read(model, row) == turns


@pytest.mark.parametrize("value", [False, 0, "0", "false", "No", 0.0])
@pytest.mark.parametrize("flag", ["train", "training", "loss", "weight"])
def test_a_turn_that_is_not_to_be_trained(model, flag, value):
    messages = [user(), assistant("bad", **{flag: value}), user("No"), assistant(**{flag: True})]
    assert read(model, {"messages": messages}) == CORRECTED


def test_nor_is_it_trained_with_the_prompts(model):
    data = jsonl([{"messages": [user(), assistant("bad", train=False), user("No"), assistant()]}])
    (example,) = dry_run(model, data, "--no-completions-only")["examples"]
    assert [word in "".join(example["trained"]) for word in ("Q", "bad", "No", "A<")] == [True, False, True, True]


@pytest.mark.parametrize(
    ("column", "good", "bad"), [("label", True, False), ("label", "True", "FALSE"), ("kto_tag", 1, 0)]
)
@pytest.mark.parametrize("as_chat", [False, True])
def test_an_answer_that_is_marked_as_bad_is_left_out(model, column, good, bad, as_chat):
    def row(answer):
        return {"messages": [user(), assistant(answer)]} if as_chat else {"prompt": "Q", "completion": answer}

    data = jsonl([{**row("bad"), column: bad}, {**row("A"), column: good}])
    assert read(model, data, "--objective", "sft") == PAIR
    said = dry_run(model, data, "--objective", "sft")["said"]
    assert f"Dropped 1 row for training whose answer '{column}' marks as bad" in said
    assert dry_run(model, data, "--ignore", column)["rows"]["train"] == 2
    assert "marks every answer" in refusal(model, jsonl([{**row("bad"), column: bad}]))


CHAT = {"messages": [user(), assistant()]}
REFUSED = {
    "a label that may be a class": ({"prompt": "Q", "completion": "A", "label": 1}, "--columns verdict=label"),
    "a rating": ({**CHAT, "rating": 1}, "--ignore rating"),
    "a rejected answer": ({"prompt": "Q", "completion": "A", "rejected": "bad"}, "--ignore rejected"),
    "preferences": ({"prompt": "Q", "chosen": "A", "rejected": "bad"}, "--columns completion=chosen"),
    "preferences as chats": (
        {"prompt": "Q", "chosen": [user(), assistant()], "rejected": [user(), assistant("bad")]},
        "--columns completion=chosen",
    ),
    "ShareGPT's preferences": (
        {"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}, "rejected": "x"},
        "--columns completion=chosen",
    ),
    "a second answer": ({"question": "Q", "answer": "4", "solution": "A"}, "--columns completion=solution"),
    "a context beside a chat": ({**CHAT, "context": "C"}, "--ignore context"),
    "a text with a summary": ({"text": "Q", "summary": "A"}, "--columns prompt=text completion=summary"),
    "half a weight": ({"messages": [user(), assistant(weight=0.5)]}, "--ignore weight"),
    "a mask": ({"messages": [user(), assistant(mask=True)]}, "--ignore mask"),
    "tools that the template drops": ({**CHAT, "tools": [FUNCTION]}, "--ignore tools"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_field_is_refused_with_the_option_that_works(model, name):
    row, option = REFUSED[name]
    assert option in refusal(model, jsonl([row]), "--objective", "sft")
    assert read(model, row, *option.split()) == PAIR


def test_a_field_that_only_a_later_row_has(model):
    rows = [{"question": "Q", "answer": "A"}] * 3
    assert "line 4: the column 'reward'" in refusal(model, jsonl([*rows, {**rows[0], "reward": -1}]))
    report = dry_run(model, jsonl([*rows, {**rows[0], "source": "web"}, {**rows[0], "source": None}]))
    assert report["left_out"] == {"the column 'source'": 1}
    assert "Left out of the text for training: the column 'source' (1 row)" in report["said"]


def test_what_else_is_left_out_is_counted(model):
    rows = [
        {"messages": [user(name="Ann"), assistant(), user("Bye")]},
        {"messages": [user(" "), assistant()]},
        CHAT,
        CHAT,
    ]
    report = dry_run(model, jsonl(rows))
    assert report["left_out"] == {"a turn's 'name'": 1, "the turns after the last answer": 1}
    assert report["rows"]["dropped_empty"] == 1


def test_an_answer_that_is_a_position_among_choices(model):
    assert "from 0 or from 1" in refusal(model, jsonl([{"question": "Q", "choices": ["x", "y"], "answer": 1}]))


THOUGHT = ["user: Q", "*assistant: <think>\nT\n</think>\n\nA"]
WITH_REASONING = [
    {"question": "Q", "reasoning": "T", "answer": "A"},
    *({"messages": [user(), assistant(**{key: "T"})]} for key in ("reasoning_content", "thinking", "reasoning")),
    {"messages": [user(), assistant([{"type": "thinking", "thinking": "T"}, {"type": "text", "text": "A"}])]},
]


@pytest.mark.parametrize("row", WITH_REASONING)
def test_reasoning(model, row):
    assert read(model, row) == THOUGHT
    own_key = jobs.CHAT.replace("{{ turn.content }}", "{{ turn.thinking }}{{ turn.content }}")
    assert read(model, row, *template(own_key)) == [PAIR[0], "*assistant: TA"]
    stripping = template(jobs.CHAT.replace("turn.content", "turn.content.split('</think>\n\n')[-1]"))
    assert "leaves out the reasoning in turn 2" in refusal(model, jsonl([row]), *stripping)
    assert read(model, row, *stripping, "--ignore", "reasoning") == PAIR


def test_a_turn_that_the_template_drops(model):
    without_system = template(jobs.CHAT.replace("in messages", "in messages if turn.role != 'system'"))
    assert "leaves out turn 1, the system's" in refusal(model, jsonl([{**CHAT, "system": "Be brief"}]), *without_system)


def test_three_ways_to_call_a_function_give_one_text(model):
    as_text, result = {**CALL, "arguments": json.dumps(CALL["arguments"])}, {"role": "tool", "content": "3"}
    calling = assistant(None, tool_calls=[{"type": "function", "function": as_text}])
    said = [("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "3"), ("gpt", "A")]
    rows = [
        {"messages": [user(), calling, result, assistant()], "tools": [{"type": "function", "function": FUNCTION}]},
        {"messages": [user(), assistant(None, function_call=as_text), result, assistant()], "functions": [FUNCTION]},
        {"conversations": [{"from": who, "value": text} for who, text in said], "tools": json.dumps([FUNCTION])},
    ]
    first, *others = (dry_run(model, jsonl([row]), *template(WITH_TOOLS))["examples"] for row in rows)
    assert others == [first, first]
    assert first[0]["trained"] == [f"<call>{json.dumps(CALL)}</call><|end|>", "A<|end|>"]
    assert '"default": null' in first[0]["text"]


@pytest.mark.parametrize("how", ["json", "pandas", "pandas from parquet"])
def test_turns_in_the_cells_of_a_csv_file(model, how):
    turns = [user("It's } {"), assistant("bad"), user("No"), assistant()]
    for row in ({"messages": turns}, {"prompt": turns[:3], "completion": turns[3:]}):
        frame = pd.DataFrame([{key: json.dumps(value) if how == "json" else value for key, value in row.items()}])
        if how == "pandas from parquet":
            frame.to_parquet("a.parquet")
            frame = pd.read_parquet("a.parquet")
        frame.to_csv("a.csv", index=False)
        assert read(model, "a.csv") == ["user: It's } {", "*" * ("messages" in row) + CORRECTED[1], *CORRECTED[2:]]


def test_a_prompt_from_several_columns(model):
    row = {"Title": "T {x}", "body": "B", "context": "C", "answer": "A"}
    assert read(model, row, "--prompt-template", r"{title}\n{{{body}}}") == ["user: T {x}\n{B}", PAIR[1]]
    assert "no column 'titel' for prompt_template" in refusal(model, jsonl([row]), "--prompt-template", "{titel}")
    assert "prompt_template must be" in refusal(model, jsonl([row]), "--prompt-template", "{body!r}")


def test_one_system_prompt(model):
    assert read(model, CHAT, "--system-prompt", "S") == ["system: S", *PAIR]
    report = dry_run(model, jsonl([{**CHAT, "system": "own"}]), "--system-prompt", "S")
    assert list(report["left_out"]) == ["system_prompt, as the row has one of its own"]


def test_keywords_for_the_template(model):
    thinking = template(jobs.CHAT.replace("{{ turn.content }}", "{{ turn.content }}{{ '!' if loud is true }}"))
    loud = ["user: Q!", "*assistant: A!"]
    assert read(model, CHAT, *thinking, "--chat-template-kwargs", "loud=true") == loud
    assert read(model, {**CHAT, "chat_template_kwargs": {"loud": True, "chat_template": "x"}}, *thinking) == loud
    assert refusal(model, jsonl([CHAT]), *thinking, "--chat-template-kwargs", "lod=1").endswith("Did you mean 'loud'?")


TURNS = [user(), assistant("bad"), user("No"), assistant()]
SYSTEM = {"role": "system", "content": "S"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q", "chosen": [SYSTEM, user(), assistant()]}, ["system: S", *PAIR]),
        ({"prompt": [SYSTEM, user()], "chosen": [user(), assistant()]}, ["system: S", *PAIR]),
        ({"prompt": "No", "chosen": TURNS}, CORRECTED),
        ({"prompt": TURNS[:3], "chosen": TURNS[2:]}, CORRECTED),
        ({"prompt": "Q", "chosen": [user(), assistant()], "messages": [user(), assistant()]}, PAIR),
    ],
)
def test_a_chosen_chat_has_its_prompt_once(model, row, expected):
    assert read(model, row, "--columns", "completion=chosen") == expected


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"messages": [user(), assistant([{"type": "text", "text": "A", "train": False}])]}], "only whole turns"),
        ([{"messages": [user(), assistant(channel="analysis"), assistant()]}], "by its channel"),
        ([{"question": "1+1?", "choices": ["4", "2", "1"], "answer": 1}], "is a position"),
        ([{"question": "Q", "A": "x", "B": "y", "answer": "B"}], "--prompt-template"),
        ([{"question": "Q", "article": "x", "answer": "B"}], "context=article"),
        ([{"question": "Q", "answer": "A", "is_safe": False}], "verdict=is_safe"),
        ([{"question": "Q", "answer": "A", "Answer": "B"}], "has both"),
        ([{"question": "Q", "answer": "A", "split": name} for name in ("train", "test")], "--ignore split"),
        ([{"text": "Q", "label_text": "A", "is_correct": False}], "marks every answer"),
    ],
)
def test_a_row_that_would_teach_the_wrong_thing_is_refused(model, rows, cause):
    assert cause in refusal(model, jsonl(rows))


def test_ignored_reasoning_is_left_out_of_the_text_too(model):
    row = {"messages": [user(), assistant("<think>R</think>\nA")]}
    assert read(model, row, "--ignore", "reasoning") == PAIR


def test_with_prompts_the_answers_inside_a_prompt_are_trained(model):
    data = jsonl([{"prompt": TURNS[:3], "completion": TURNS[3:]}])
    (example,) = dry_run(model, data, "--no-completions-only")["examples"]
    assert "bad" in "".join(example["trained"])


def test_chats_that_differ_only_in_what_is_cut_off_are_duplicates(model):
    rows = [
        {"messages": [user(f"q{i}"), assistant(), user(f"z{k}"), assistant("b " * 99)]}
        for i in range(40)
        for k in range(5)
    ]
    found = dry_run(model, jsonl(rows), "--max-length", "60")
    assert (found["rows"]["train"], found["rows"]["eval"]) == (175, 25)
