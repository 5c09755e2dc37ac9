# Harbor tasks, such as Terminal-Bench's. Download them into the folder `tasks` first.
task:
  name: harbor
  allow_network: tests  # most published tests install pytest when they start
data: {train_data: tasks, val_data: tasks}
sandbox: {backend: podman}
generator: {model: Qwen/Qwen3-8B}
backend: skyrl-train
