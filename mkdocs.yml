# The site's settings, for Zensical. `make docs` runs tools/gather_docs.py to fill docs_dir first.
site_name: seqkit
site_description: Variable-length sequences for JAX
docs_dir: build/pages
site_dir: build/site

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - Getting started:
      - install.md
      - training.md
      - changelog.md
      - Notebooks:
          - notebooks/1_ragged_batches.md
          - notebooks/2_sentiment.md
          - notebooks/3_nce_and_text.md
          - notebooks/4_your_own_cell.md
          - notebooks/5_recall.md
          - notebooks/6_hybrid.md
          - notebooks/7_forecasting.md
      - Examples:
          - examples/chat.md
          - examples/finetune.md
          - examples/reverse.md
          - examples/search.md
          - examples/sensors.md
          - examples/speech.md
  - Data:
      - data.md
      - datasets.md
      - operations.md
  - Models:
      - layers.md
      - attention.md
      - encoders.md
      - rnn.md
      - rl.md
      - linear-attention.md
      - losses.md
      - pretrained.md
      - weights.md
      - checkpoints.md
      - export.md
  - Inference:
      - generation.md
      - decoding.md
      - scoring.md
  - Command line:
      - recipes.md
      - flags.md
      - files.md
  - Speed:
      - performance.md
      - native.md
      - devices.md
      - fused.md
  - Other frameworks:
      - frameworks.md
      - paddle.md
  - Reference:
      - reference.md
      - glossary.md
  - Contributing:
      - architecture.md
      - step-compiler.md
