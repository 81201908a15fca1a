# `make docs` builds this into build/site. tools/docs_hooks.py adds the pages that live outside docs/.
site_name: seqkit
site_description: Variable-length sequences for JAX
site_dir: build/site
hooks: [tools/docs_hooks.py]
watch: [README.md, CHANGELOG.md, examples, notebooks, seqkit]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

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
  - search:
      separator: '[\s\-.,:;!=\[\]()"`/]+'
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      cache: false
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
      - CHANGELOG.md
      - Notebooks:
          - notebooks/1_ragged_batches.ipynb
          - notebooks/2_sentiment.ipynb
          - notebooks/3_nce_and_text.ipynb
          - notebooks/4_your_own_cell.ipynb
          - notebooks/5_recall.ipynb
          - notebooks/6_hybrid.ipynb
      - Examples:
          - examples/finetune.md
          - examples/reverse.md
          - examples/sensors.md
          - examples/speech.md
  - Data:
      - data.md
      - datasets.md
      - operations.md
  - Models:
      - layers.md
      - attention.md
      - rnn.md
      - linear-attention.md
      - losses.md
      - pretrained.md
      - checkpoints.md
      - export.md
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
