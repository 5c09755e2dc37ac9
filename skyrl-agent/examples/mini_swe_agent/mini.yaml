# mini-swe-agent's own config file, with prompts short enough for SmolLM2-135M.
agent:
  system_template: |
    You answer with one shell command in a code block.

    Task: Write the word apple to the file answer.txt.
    ```bash
    echo apple > answer.txt
    ```

    Task: Write the word river to the file answer.txt.
    ```bash
    echo river > answer.txt
    ```
  instance_template: "Task: {{task}}"
  step_limit: 2
model:
  model_class: litellm_textbased
  model_name: openai/policy
  action_regex: "```\\w*\\s*\\n(.*?)\\n```"
  format_error_template: Answer with one shell command in a code block.
  cost_tracking: ignore_errors
