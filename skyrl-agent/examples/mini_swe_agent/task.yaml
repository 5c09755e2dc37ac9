# mini-swe-agent, as it comes from PyPI, trains SmolLM2-135M from inside the sandbox. First install it:
#   uv venv outputs/mini && uv pip install --compile-bytecode --python outputs/mini mini-swe-agent==2.4.6
agent:
  name: program
  command: mini --agent-class default --config "$SKYRL_FILES/mini.yaml" --task "$(cat "$SKYRL_FILES/prompt.txt")"
  files: [mini.yaml]
task: {name: general, grader: qa, answer_file: answer.txt, instruction: ""}
data: {train_data: words.jsonl}
sandbox:
  environments: [outputs/mini]
  variables: {MSWEA_CONFIGURED: "true", LITELLM_LOCAL_MODEL_COST_MAP: "True"}
generator:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  n_samples_per_prompt: 4
  temperature: 1.1
  max_generate_length: 24
  max_sequence_length: 1024
trainer:
  train_batch_size: 1
  max_training_steps: 1
