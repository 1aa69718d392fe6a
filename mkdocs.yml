site_name: exactmetrics
theme:
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [wide.css]
nav:
  - Home: index.md
  - Get started:
      - getting-started.md
      - from-torchmetrics.md
  - My loop or framework:
      - which-rows-count.md
      - lightning.md
      - huggingface.md
      - frameworks.md
      - gpus.md
      - functional.md
      - gathering.md
  - My task:
      - classification.md
      - clinical.md
      - sums.md
      - segmentation.md
      - detection.md
      - images.md
      - generative.md
      - text.md
      - retrieval.md
      - protocols.md
      - runs.md
      - verification.md
      - wrappers.md
      - writing-a-metric.md
  - Is it better?: statistics.md
  - Saving: resuming.md
  - Reference:
      - inputs.md
      - containers.md
      - errors.md
      - api.md
  - Internals:
      - how-it-works.md
      - benchmarks.md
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
