version: 1
agent: {name: react, tool_format: tags}
task: {name: general, grader: qa}
data: {val_data: rows.csv}
generator: {model: served, max_generate_length: 16, seed: 3}
dispatcher: {name: batch, workers: 2}
backend: {name: openai}
