"""DPO in a TrainingSession: teach SmolLM2-135M-Instruct to prefer a bare answer to a wordy one."""

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, set_seed

from looptrainer import LoopOptions, LoopTrainer, TrainingSession

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 6


def pair_of_rows(tokenizer, a, b):
    """The chosen row comes first, and then the rejected one."""
    chat = [{"role": "user", "content": f"What is {a} + {b}?"}]
    prompt = tokenizer(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)).input_ids
    texts = f"{a + b}", f"The sum of {a} and {b} is {a + b}."
    answers = [tokenizer(text + tokenizer.eos_token).input_ids for text in texts]
    return [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for answer in answers]


def with_reference(session, rows):
    """The reference is the same model with its adapter switched off."""
    reference = session.forward(rows, reference=True).logprobs
    return [{**row, "ref_logprobs": logprobs} for row, logprobs in zip(rows, reference, strict=True)]


if __name__ == "__main__":
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).float()
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    settings = {"learning_rate": 1e-4, "lr_scheduler_type": "constant", "report_to": [], "disable_tqdm": True}
    args, tokenizer = TrainingArguments("outputs/dpo", **settings), AutoTokenizer.from_pretrained(MODEL)

    with TrainingSession(LoopTrainer(model, args, loop_options=LoopOptions(unpad=True))) as session:
        while session.step < STEPS:  # Each step has sums that no earlier one had.
            rows = [row for b in range(4) for row in pair_of_rows(tokenizer, session.step + 2, b + 3)]
            result = session.forward_backward(with_reference(session, rows), "dpo", beta=0.1)
            print(f"step {session.optim_step()}  loss {result.loss:.3f}  margin {result.metrics['margin']:.2f}")
