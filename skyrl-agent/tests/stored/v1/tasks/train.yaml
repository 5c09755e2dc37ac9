agent: {name: react, system_prompt: be brief}
task: {name: general, grader: qa, instruction: one digit}
data: {train_data: rows.csv}
generator: {model: model, max_generate_length: 1, n_samples_per_prompt: 32, mask_cut: false}
backend: skyrl-train
trainer:
  device: cpu
  max_training_steps: 1
  train_batch_size: 2
  policy: {model: {lora: {rank: 2}}, optimizer_config: {lr: 0.05}}
