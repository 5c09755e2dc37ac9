# Questions about made-up towns. With task.fetch=true, pages whose `url` the corpus gives are read from their sites.
task: {name: web_research, corpus: pages.jsonl, topk: 1, snippet_characters: 0, instruction: ""}
agent:
  tool_format: tags
  system_prompt: Search, read the page, then answer.
  describe_tools: false
  examples:
    - {role: user, content: "Who is the mayor of Ansk?"}
    - {role: assistant, content: <search>Ansk</search>}
    - {role: user, content: <result>Ansk</result>}
    - {role: assistant, content: <read>Ansk</read>}
    - {role: user, content: <result>Ansk is a town on the river Oule. Its mayor is Mirel.</result>}
    - {role: assistant, content: <answer>Mirel</answer>}
    - {role: user, content: "Who is the mayor of Borva?"}
    - {role: assistant, content: <search>Borva</search>}
    - {role: user, content: <result>Borva</result>}
    - {role: assistant, content: <read>Borva</read>}
    - {role: user, content: <result>Borva is a town by the sea. Its mayor is Tomas.</result>}
    - {role: assistant, content: <answer>Tomas</answer>}
data: {val_data: questions.jsonl}
generator:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_generate_length: 32
  max_turns: 4
  max_sequence_length: 1024
