# A document of over 5,120 tokens, read in a context of 512.
task: {name: memagent, instruction: Answer with the number alone.}
data:
  val_data: generated:needles.py:Needles:validation:1
generator:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_sequence_length: 512
  max_generate_length: 16
