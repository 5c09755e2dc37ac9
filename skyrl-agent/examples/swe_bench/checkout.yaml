# One instance under bubblewrap. First: python examples/swe_bench/prepare_django.py outputs/django
# Then give its row: skyrl-agent run examples/swe_bench/checkout.yaml data.val_data=django-16255.jsonl
task: {name: swe_bench, checkout: outputs/django/Django-4.1.3}
agent: coding
generator:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_generate_length: 256
  max_turns: 10
sandbox:
  environments: [outputs/django/venv]
