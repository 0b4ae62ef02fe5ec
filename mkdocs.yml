# `make docs` builds the site. CONTRIBUTING.md says how to edit it.
site_name: lightning_sharded
site_description: Tensor parallelism plus FSDP2 or ZeRO-3 for an unchanged LightningModule

nav:
  - Home: index.md
  - tutorial.md
  - How-to:
      - how-to/choose-a-layout.md
      - how-to/from-ddp.md
      - how-to/from-fsdp.md
      - how-to/from-model-parallel.md
      - how-to/from-deepspeed.md
      - how-to/hugging-face.md
      - how-to/pretraining.md
      - how-to/large-models.md
      - how-to/experts.md
      - how-to/long-sequences.md
      - how-to/fabric.md
      - how-to/notebooks.md
      - how-to/cluster.md
      - how-to/object-stores.md
      - how-to/export.md
  - Guide:
      - guide/your-code.md
      - guide/optimizers.md
      - guide/data.md
      - guide/streams.md
      - guide/padded-batches.md
      - guide/less-work.md
      - guide/precision.md
      - guide/memory-options.md
      - guide/checkpoints.md
      - guide/plans.md
      - guide/engines.md
      - guide/communication.md
      - guide/callbacks.md
      - guide/gpus.md
      - guide/ecosystem.md
  - Troubleshooting:
      - troubleshooting/index.md
      - troubleshooting/errors.md
      - troubleshooting/checkpoint-errors.md
      - troubleshooting/warnings.md
      - troubleshooting/layout-dependent.md
      - troubleshooting/refused.md
  - Reference:
      - reference/api.md
      - reference/command.md
      - reference/checkpoint-format.md
      - reference/glossary.md
      - benchmarks.md
      - changelog.md
  - Development:
      - development/contributing.md
      - development/architecture.md
      - development/simulated-device.md

theme:
  name: material
  font: false # The site fetches nothing from other hosts.
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: deep purple
      accent: deep purple
      toggle: { icon: material/weather-night, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: deep purple
      accent: deep purple
      toggle: { icon: material/weather-sunny, name: Switch to light mode }
  features:
    - content.code.copy
    - navigation.footer
    - search.highlight
    - toc.follow
extra_css: [theme/style.css]

hooks: [docs/theme/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, lightning_sharded]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - sane_lists
  - toc:
      permalink: true
      # The anchors that a git host makes, so that one link serves in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search:
      pipeline: [stopWordFilter, trimmer] # so that a pasted message matches by its rare words
      separator: '[\s\-,:!=\[\]()"`/]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # Read the source, and import nothing.
            docstring_options: { returns_named_value: false }
            docstring_section_style: list
            heading_level: 3
            line_length: 80
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
