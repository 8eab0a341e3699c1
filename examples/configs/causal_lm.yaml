# LoRA on a causal LM. It needs the extras [launch,peft], and transformers 4.56 or later.
#   looptrainer run examples/configs/causal_lm.yaml [data=FILE.csv]
name: HuggingFaceTB/SmolLM2-135M
data: null # a CSV file with the column text; by default, docstrings from Python's library

args:
  output_dir: runs/causal_lm
  max_steps: 24
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 2
  logging_steps: 4
  save_steps: 8
  save_total_limit: 2
  label_names: [labels]
  report_to: []

loop_options:
  unpad: true
  eval_on_start: true

tokenizer:
  _target_: transformers.AutoTokenizer.from_pretrained
  pretrained_model_name_or_path: ${name}
  pad_token: <|endoftext|>

model:
  _target_: transformers.AutoModelForCausalLM.from_pretrained
  pretrained_model_name_or_path: ${name}
  dtype: float32

adapter:
  _target_: peft.LoraConfig
  task_type: CAUSAL_LM
  r: 16
  lora_alpha: 32
  target_modules: all-linear

train_dataset:
  _target_: rows.texts # rows.py is beside this file
  tokenizer: ${built:tokenizer}
  path: ${data}

eval_dataset:
  _target_: rows.texts
  tokenizer: ${built:tokenizer}
  path: ${data}
  held_out: true

data_collator:
  _target_: transformers.DataCollatorForSeq2Seq
  tokenizer: ${built:tokenizer}

optimizer:
  _target_: torch.optim.AdamW
  lr: 5e-4

scheduler:
  _target_: transformers.get_cosine_schedule_with_warmup

warmup:
  ratio: 0.1
