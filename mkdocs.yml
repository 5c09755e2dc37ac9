site_name: SkyRL
site_description: Reinforcement learning on language models that starts on a laptop

theme:
  name: readthedocs
  highlightjs: false # it would come from another site
  navigation_depth: 2

extra_css: [docs/site.css]

markdown_extensions:
  - codehilite: {noclasses: true, nobackground: true, guess_lang: false}

# With this hook, the site has the repository's layout, and the paths below start at its root.
hooks: [scripts/site_files.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /skyrl-*/

nav:
  - Overview: README.md
  - Getting started:
      - docs/first-run.md
      - docs/install.md
      - docs/recipes.md
      - docs/public-skyrl.md
  - Training:
      - docs/training.md
      - docs/python.md
      - docs/model-families.md
      - docs/algorithms.md
      - docs/distillation.md
      - docs/replay.md
      - docs/pictures.md
      - docs/supervised.md
      - docs/chat-templates.md
      - docs/evaluation.md
      - docs/monitoring.md
      - docs/async.md
  - Environments:
      - docs/environments.md
      - docs/data.md
      - docs/tools.md
      - docs/workers.md
      - docs/sandbox.md
      - docs/adapters.md
  - Extending:
      - docs/writing-environments.md
      - docs/writing-algorithms.md
      - docs/writing-generators.md
  - Scaling out:
      - docs/gpu.md
      - docs/scaling.md
      - docs/learners.md
      - docs/megatron.md
      - docs/engines.md
  - Agents:
      - docs/agents.md
      - docs/agents-tasks.md
      - docs/agents-proxy.md
      - docs/agents-backends.md
  - The Tinker server:
      - docs/tx.md
      - docs/tx-protocol.md
  - Reference:
      - docs/config.md
      - docs/public-names.md
      - docs/formats.md
      - docs/limits.md
      - docs/support.md
      - docs/benchmarks.md
      - docs/gym-benchmarks.md
  - How it works:
      - docs/architecture.md
      - learnings/training-mechanics.md
