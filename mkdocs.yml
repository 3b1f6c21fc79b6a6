# The manual as a site. `python3 run.py docs` builds it with Zensical.
site_name: Granular + Matchbox
use_directory_urls: false
exclude_docs: |
  *.py
  public.txt
  __pycache__/

theme:
  font: false # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors are GitHub's, so that each link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - guides/importing.md
      - guides/preparing.md
      - guides/viewer.md
      - guides/text.md
      - guides/speech.md
      - guides/vision.md
      - guides/episodes.md
      - guides/models.md
      - guides/dynamic-models.md
      - guides/trainers.md
      - guides/clusters.md
      - examples.md
  - Reference:
      - Storing data:
          - reference/datasets.md
          - reference/codecs.md
          - reference/importing.md
          - reference/import-formats.md
          - reference/preparing.md
          - reference/statistics.md
          - reference/command-line.md
          - reference/viewer.md
          - reference/plugins.md
          - reference/format.md
      - Loading:
          - reference/sources.md
          - reference/loader.md
          - reference/workers.md
          - reference/packing.md
          - reference/images.md
          - reference/sounds.md
          - reference/videos.md
      - Buckets and clusters:
          - reference/cloud.md
          - reference/cloud-writing.md
          - reference/parallel-writing.md
          - reference/ray.md
          - reference/training.md
      - Matchbox:
          - reference/batches.md
          - reference/batching.md
          - reference/control-flow.md
          - reference/forks.md
          - reference/state.md
          - reference/existing-models.md
          - reference/speed.md
          - reference/operators.md
          - reference/compiling.md
          - reference/gradients.md
      - Trainers:
          - reference/huggingface.md
          - reference/lightning.md
          - reference/accelerate.md
      - Moving here:
          - reference/from-granular.md
          - reference/from-matchbox.md
      - reference/api.md
      - glossary.md
      - benchmarks.md
  - Working on it:
      - contributing.md
      - architecture.md
      - matchbox-internals.md
