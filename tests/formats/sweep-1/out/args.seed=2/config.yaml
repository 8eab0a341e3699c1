args:
  disable_tqdm: true
  gradient_accumulation_steps: 3
  learning_rate: 0.1
  logging_steps: 1
  num_train_epochs: 3
  output_dir: /gone/out/args.seed=2
  per_device_train_batch_size: 4
  remove_unused_columns: false
  report_to: []
  save_steps: 2
  seed: 2
callbacks:
  fuse:
    _target_: tests.harness.configs.Fuse
  rates:
    _target_: tests.harness.configs.Rates
data_collator:
  _partial_: true
  _target_: tests.harness.tasks.collate
model:
  _target_: tests.harness.configs.model
train_dataset:
  _target_: tests.harness.configs.rows
