"""GRPO in a TrainingSession: teach SmolLM2-135M-Instruct to answer in short words."""

import re

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, set_seed

from looptrainer import LoopOptions, LoopTrainer, TrainingSession

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 12
QUESTIONS = ["What is a cat?", "Why is the sky blue?", "What is rain?", "How do bees help us?"]


def reward(answer):
    """The share of the answer's words that have four letters or fewer."""
    words = re.findall(r"[A-Za-z]+", answer)
    return sum(len(word) <= 4 for word in words) / max(len(words), 1)


def grpo_rows(group, rewards):
    """An answer's advantage is how much better it is than the others to the same prompt."""
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    return [sample.row(advantages=advantage) for sample, advantage in zip(group, advantages, strict=True)]


if __name__ == "__main__":
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).float()
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    settings = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "report_to": [], "disable_tqdm": True}
    args, tokenizer = TrainingArguments("outputs/grpo", **settings), AutoTokenizer.from_pretrained(MODEL)
    trainer = LoopTrainer(model, args, processing_class=tokenizer, loop_options=LoopOptions(unpad=True))

    with TrainingSession(trainer) as session:
        while session.step < STEPS:
            chat = [{"role": "user", "content": QUESTIONS[session.step % len(QUESTIONS)]}]
            (group,) = session.sample([chat], num_samples=8, max_tokens=16)
            rewards = torch.tensor([reward(sample.text) for sample in group])
            session.forward_backward(grpo_rows(group, rewards), "ppo")
            print(f"step {session.optim_step():2}  reward {rewards.mean():.2f}  {group[0].text!r:.80}", flush=True)
