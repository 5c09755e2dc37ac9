# SWE-bench Verified in its official images, which you pull first, with a model behind an OpenAI-compatible server.
task: swe_bench
agent: coding
data:
  val_data: SWE-bench/SWE-bench_Verified:test
generator:
  model: Qwen/Qwen3-32B
  max_generate_length: 4096
  max_turns: 100
sandbox: {backend: docker}
dispatcher: {name: pipeline, run: 8}
backend: {name: openai, url: "http://127.0.0.1:8000/v1"}
