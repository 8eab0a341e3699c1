"""The rows of the unpadding benchmark, as token ids: from real data, or made up with about the same lengths."""

import csv
import json
import random
from dataclasses import dataclass
from itertools import chain

END, PADDING, LONGEST = 0, 1, 512
FILES = ("instructions.jsonl", "gsm8k.jsonl", "banking77.csv")


@dataclass
class Texts:
    """Each is a list of pairs of a prompt and an answer. The prompts of `intents` begin with one system prompt."""

    instructions: list
    gsm8k: list
    intents: list


def real_texts(folder, tokenizer):
    def pair(prompt, answer):
        return tokenizer(prompt).input_ids, [*tokenizer(f" {answer}", add_special_tokens=False).input_ids, END]

    def shuffled(rows):
        random.Random(0).shuffle(rows)
        return rows

    instructions, gsm8k = (
        shuffled([json.loads(line) for line in (folder / name).read_text(encoding="utf-8").splitlines()])
        for name in FILES[:2]
    )
    intents = shuffled(list(csv.reader((folder / FILES[2]).read_text(encoding="utf-8").splitlines()))[1:])
    system = f"Give the intent, one of: {', '.join(sorted({intent for _, intent in intents}))}\n"
    tasks = (pair(f"Instruction: {row['instruction']}\n{row['input']}\nAnswer:", row["output"]) for row in instructions)
    return Texts(
        [each for each in tasks if sum(map(len, each)) <= LONGEST],
        [pair(f"Question: {row['question']}\nAnswer:", row["answer"]) for row in gsm8k],
        [pair(f"{system}Message: {text}\nIntent:", intent) for text, intent in intents[:256]],
    )


def made_up_texts(vocabulary):
    rng = random.Random(0)

    def tokens(median, spread):
        length = min(max(round(rng.lognormvariate(0, spread) * median), 2), LONGEST // 2)
        return [rng.randrange(2, vocabulary) for _ in range(length)]

    system = [rng.randrange(2, vocabulary) for _ in range(580)]
    return Texts(
        [(tokens(38, 0.7), [*tokens(35, 1.1), END]) for _ in range(256)],
        [(tokens(65, 0.35), [*tokens(115, 0.45), END]) for _ in range(512)],
        [(system + tokens(16, 0.4), [*tokens(6, 0.3), END]) for _ in range(256)],
    )


def joined(pairs):
    return list(chain.from_iterable(prompt + answer for prompt, answer in pairs))


def with_context(texts, number):
    """A question after three solved ones of its own."""
    return joined(texts.gsm8k[40 + 3 * number : 43 + 3 * number]) + texts.gsm8k[number][0]


def instructions(texts, count):
    return texts.instructions[:count]


def equal_rows(texts, count):
    """Every token has a label too, so there is nothing to skip."""
    rows = (prompt + answer for prompt, answer in texts.gsm8k)
    return [([], row[:128]) for row in rows if len(row) >= 128][:count]


def system_prompt(texts, count):
    return texts.intents[:count]


def turns(texts, count):
    """Chats of six turns, each cut into a row per turn."""
    chats = (texts.instructions[start : start + 6] for start in range(0, count, 6))
    return [(joined(chat[:turn]) + prompt, answer) for chat in chats for turn, (prompt, answer) in enumerate(chat)]


def two_shot(texts, count):
    return [(joined(texts.gsm8k[100:102]) + prompt, answer) for prompt, answer in texts.gsm8k[:count]]


def groups_of_eight(texts, count):
    return [(with_context(texts, number // 8), texts.gsm8k[60 + number][1]) for number in range(count)]


def pairs(texts, count):
    """The chosen row and then the rejected one."""
    answers = ((number, texts.gsm8k[number + other][1]) for number in range(count) for other in (0, 30))
    return [(with_context(texts, number), answer) for number, answer in answers]


def distinct_tokens(rows):
    """The nodes of the rows' prefix tree."""
    root, count = {}, 0
    for prompt, answer in rows:
        node = root
        for token in prompt + answer:
            count += token not in node
            node = node.setdefault(token, {})
    return count


def padded_tokens(rows, batch_size):
    lengths = [len(prompt + answer) for prompt, answer in rows]
    return sum(batch_size * max(lengths[start : start + batch_size]) for start in range(0, len(rows), batch_size))
