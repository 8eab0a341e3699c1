# A text classifier. It needs the extra [launch].
#   looptrainer run examples/configs/classifier.yaml [data=FILE.csv]
name: distilbert/distilbert-base-uncased
data: null # a CSV file with the columns text and category; by default, docstrings and their modules

args:
  output_dir: runs/classifier
  num_train_epochs: 4
  per_device_train_batch_size: 16
  per_device_eval_batch_size: 32
  learning_rate: 1e-4
  logging_steps: 20
  save_strategy: epoch
  save_total_limit: 1
  report_to: []

loop_options:
  unpad: true

tokenizer:
  _target_: transformers.AutoTokenizer.from_pretrained
  pretrained_model_name_or_path: ${name}

model:
  _target_: transformers.AutoModelForSequenceClassification.from_pretrained
  pretrained_model_name_or_path: ${name}
  id2label: ${built:train_dataset.id2label}
  label2id: ${built:train_dataset.label2id}

train_dataset:
  _target_: rows.Labelled # rows.py is beside this file
  tokenizer: ${built:tokenizer}
  path: ${data}

eval_dataset:
  _target_: rows.Labelled
  tokenizer: ${built:tokenizer}
  path: ${data}
  held_out: true

compute_metrics:
  _target_: rows.accuracy
  _partial_: true

scheduler:
  _target_: torch.optim.lr_scheduler.CosineAnnealingLR

warmup:
  epochs: 0.5
