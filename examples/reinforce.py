"""Sample, score, update: teach SmolLM2-135M-Instruct to use short words, by policy gradient in a TrainingSession."""

import argparse
import re

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, set_seed

from looptrainer import LoopTrainer, TrainingSession

QUESTIONS = ["What is a cat?", "Why is the sky blue?", "What is rain?", "How do bees help us?"]
SAMPLES, MOST_TOKENS = 8, 16


def sample(model, tokenizer, question):
    """Generate a batch of answers to one question. Only the answers have labels."""
    chat = tokenizer.apply_chat_template(
        [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": question}],
        add_generation_prompt=True,
        tokenize=False,
    )
    prompt = tokenizer([chat] * SAMPLES, return_tensors="pt").to(model.device)
    ids = model.eval().generate(**prompt, do_sample=True, top_k=0, max_new_tokens=MOST_TOKENS, use_cache=True)
    ends = ids[:, prompt.input_ids.shape[1] :].eq(tokenizer.eos_token_id).long()
    answer = ends.cumsum(1) - ends == 0  # An answer runs up to and including its first end token.
    labelled = torch.cat([torch.zeros_like(prompt.input_ids, dtype=torch.bool), answer], 1)
    return {"input_ids": ids, "labels": ids.masked_fill(~labelled, -100)}


def reward(answer):
    """Return the share of the answer's words that have four letters or fewer."""
    words = re.findall(r"[A-Za-z]+", answer)
    return sum(len(word) <= 4 for word in words) / max(len(words), 1)


def policy_loss(model, batch):
    """The REINFORCE loss: each answer token's negative log-probability, times the answer's advantage."""
    logits, labels = model(input_ids=batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    labelled = labels != -100
    surprise = torch.nn.functional.cross_entropy(logits[labelled], labels[labelled], reduction="none")
    return (surprise * batch["advantage"][:, None].expand_as(labels)[labelled]).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=12, help="default: %(default)s")
    options = parser.parse_args()
    set_seed(0)
    tokenizer, model = (kind.from_pretrained(options.model) for kind in (AutoTokenizer, AutoModelForCausalLM))
    model = get_peft_model(model.float(), LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    settings = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "report_to": [], "disable_tqdm": True}
    trainer = LoopTrainer(model, TrainingArguments("outputs/reinforce", **settings))

    with TrainingSession(trainer, max_steps=options.steps) as session:
        while session.step < session.max_steps:
            batch = sample(session.model, tokenizer, QUESTIONS[session.step % len(QUESTIONS)])
            answers = [tokenizer.decode(labels[labels != -100]) for labels in batch["labels"]]
            rewards = torch.tensor([reward(answer) for answer in answers])
            batch["advantage"] = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            session.forward_backward(batch, loss_fn=policy_loss)
            print(f"step {session.optim_step():2}  reward {rewards.mean():.2f}  {answers[0]!r:.80}", flush=True)


if __name__ == "__main__":
    main()
