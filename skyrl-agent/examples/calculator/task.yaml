# SmolLM2-135M learns to answer word problems through a calculator.
agent:
  name: react
  tool_format: tags
  system_prompt: Use the calculator.
  describe_tools: false
  examples:
    - {role: user, content: "What is 52 plus 19?"}
    - {role: assistant, content: <calc>52+19</calc>}
    - {role: user, content: <result>71</result>}
    - {role: assistant, content: It is 71.}
    - {role: user, content: Multiply 38 by 27.}
    - {role: assistant, content: <calc>38*27</calc>}
    - {role: user, content: <result>1026</result>}
    - {role: assistant, content: It is 1026.}
task: calculator.py:WordProblems
tools: [calculator.py:Calculator]
data:
  train_data: generated:calculator.py:WordProblems:train
  val_data: generated:calculator.py:WordProblems:validation:120
generator:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  n_samples_per_prompt: 8
  max_generate_length: 16
  max_turns: 2
  max_sequence_length: 512
  mask_cut: false  # rambling on is a mistake to unlearn here
dispatcher: {name: pipeline, run: 120}
backend: skyrl-train
trainer:
  train_batch_size: 6
  max_training_steps: 20
  eval_interval: 10
  max_ckpts_to_keep: 1
  policy:
    model: {lora: {rank: 8, alpha: 32}}
    optimizer_config: {lr: 0.0002}
