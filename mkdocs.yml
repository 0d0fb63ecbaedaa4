site_name: hptio
site_dir: build/site
strict: true
# So that the site can be read from the disk, without a server.
use_directory_urls: false
exclude_docs: /site/*.py
extra_css: [site/tables.css]
hooks: [docs/site/pages.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that one link works in the repository and on the site.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/site/docstrings.py]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Quickstart: quickstart.md
  - Guides:
      - guides/port-a-model.md
      - guides/free-your-disk.md
      - guides/shrink-a-folder.md
      - guides/use-a-packed-model.md
      - guides/get-out-of-pickle.md
      - guides/move-to-hptio.md
      - guides/convert-checkpoints.md
      - guides/save-and-load.md
      - guides/map-pretrained-weights.md
      - guides/choose-compression.md
      - guides/store-a-delta.md
      - guides/resume-training.md
      - guides/load-into-a-model.md
      - guides/save-while-training.md
      - guides/train-with-transformers.md
      - guides/train-with-lightning.md
      - guides/train-with-accelerate.md
      - guides/sync-weights.md
      - guides/save-from-many-ranks.md
      - guides/use-object-stores.md
      - guides/merge-models.md
      - guides/compute-on-weights.md
  - Reference:
      - reference/install.md
      - reference/windows.md
      - reference/cli.md
      - reference/folders.md
      - reference/packing.md
      - reference/store.md
      - reference/integrations.md
      - reference/models.md
      - reference/mapping.md
      - reference/matching.md
      - reference/compression.md
      - reference/formats.md
      - reference/pickles.md
      - reference/training.md
      - reference/trainers.md
      - reference/distributed.md
      - reference/storage.md
      - reference/merging.md
      - reference/dequantising.md
      - reference/tensors.md
      - reference/gpu.md
      - reference/performance.md
      - reference/benchmarks.md
      - reference/reliability.md
      - reference/format.md
      - reference/quantised-codec.md
      - reference/architecture.md
  - API:
      - api/hptio.md
      - api/ops.md
      - api/libraries.md
      - api/commands.md
