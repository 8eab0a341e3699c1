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
  - Quickstart: quickstart.md
  - The loop:
      - phases.md
      - customising.md
      - recipes.md
      - options.md
      - speed.md
      - trainers.md
      - checkpoints.md
      - faults.md
  - Other ways to drive it:
      - session.md
      - finetune.md
      - finetune-data.md
      - launch.md
  - Reference:
      - api.md
      - differences.md
      - compatibility.md
      - formats.md
      - benchmarks.md
      - CHANGELOG.md
  - The project:
      - CONTRIBUTING.md
      - development.md
