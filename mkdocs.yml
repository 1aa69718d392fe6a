site_name: exactmetrics
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [wide.css]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Home: index.md
  - getting-started.md
  - Evaluating:
      - which-rows-count.md
      - inputs.md
      - statistics.md
      - lightning.md
      - huggingface.md
      - frameworks.md
      - gpus.md
      - from-torchmetrics.md
      - functional.md
      - resuming.md
      - gathering.md
      - errors.md
  - Metrics:
      - classification.md
      - clinical.md
      - sums.md
      - images.md
      - generative.md
      - segmentation.md
      - text.md
      - detection.md
      - retrieval.md
      - protocols.md
      - runs.md
      - verification.md
      - containers.md
      - wrappers.md
      - writing-a-metric.md
  - Reference:
      - how-it-works.md
      - benchmarks.md
      - api.md
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            filters: public
            extensions: [unpack_typeddict]
