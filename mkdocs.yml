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
  - Start:
      - docs/start.md
      - docs/data.md
      - docs/writing-environments.md
      - docs/isolation.md
  - Train:
      - docs/training.md
      - docs/python.md
      - docs/algorithms.md
      - docs/supervised.md
      - docs/models.md
      - docs/monitoring.md
  - Scale:
      - docs/gpu.md
      - docs/scaling.md
      - docs/engines.md
  - Agents and Tinker:
      - docs/agents.md
      - docs/agents-tasks.md
      - docs/tx.md
  - Reference:
      - docs/config.md
      - docs/formats.md
      - docs/support.md
      - docs/public-names.md
      - docs/architecture.md
      - docs/benchmarks.md
      - learnings/training-mechanics.md
