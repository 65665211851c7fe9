site_name: diffusers-provenance
site_description: Watermarks in a diffusion model's weights, with a bounded false-positive rate
use_directory_urls: false  # the site also opens from disk
strict: true

theme:
  name: material
  font: false  # nothing is loaded from another host
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site.css]

exclude_docs: hooks/
hooks:
  - docs/hooks/root_pages.py
  - docs/hooks/options.py
  - docs/hooks/equations.py

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            filters: ["!^_"]
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - admonition
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: math
          class: arithmatex
          format: !!python/object/apply:pymdownx.arithmatex.arithmatex_fenced_format
            kwds: {mode: generic, tag: div}
  - toc:
      permalink: true

nav:
  - Overview: index.md
  - Guides:
      - guides/model-publisher.md
      - guides/serving.md
      - guides/training-loop.md
      - guides/artist.md
      - guides/platform.md
      - guides/scientist.md
      - guides/large-jobs.md
  - Reference:
      - Registry: reference/registry.md
      - reference/pipelines.md
      - reference/audio.md
      - reference/api.md
      - reference/cli.md
      - reference/training.md
      - reference/training-report.md
      - reference/training-options.md
      - reference/publishing.md
      - reference/credentials.md
      - reference/output-log.md
      - reference/files.md
      - reference/formats.md
  - Methods:
      - methods/detection.md
      - methods/codecs.md
      - methods/promark.md
      - methods/dualmark.md
      - methods/mirror.md
  - Evidence and limits:
      - results.md
      - threat-model.md
      - limits.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
