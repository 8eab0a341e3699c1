site_name: looptrainer
theme: { name: readthedocs, navigation_depth: 2 }
hooks: [tools/site.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            filters: ["!^_"]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Overview: index.md
  - Start:
      - start.md
      - quickstart.md
  - Guides:
      - which-method.md
      - losses.md
      - updates.md
      - data.md
      - metrics.md
      - evaluation.md
      - checkpoints.md
      - check.md
      - faults.md
      - speed.md
      - devices.md
      - trainers.md
      - session.md
      - rl.md
      - finetune-guide.md
      - finetune.md
      - finetune-data.md
      - launch.md
      - recipes.md
  - Explanation:
      - one-step.md
      - loss-weighting.md
  - Reference:
      - phases.md
      - options.md
      - api.md
      - differences.md
      - compatibility.md
      - formats.md
      - benchmarks.md
  - The project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - development.md
