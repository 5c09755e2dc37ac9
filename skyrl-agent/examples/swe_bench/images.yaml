# SWE-bench Verified in its official images, which you pull first, with a model behind an OpenAI-compatible server.
task: swe_bench
agent: coding
data:
  validation: SWE-bench/SWE-bench_Verified:test
generator:
  model: Qwen/Qwen3-32B
  max_reply_tokens: 4096
  max_steps: 100
sandbox: {backend: docker}
dispatcher: {name: pipeline, run: 8}
backend: {name: openai, url: "http://127.0.0.1:8000/v1"}
