repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff
        entry: python dev.py lint
        language: system
        types: [python]
        pass_filenames: false
      - id: types
        name: mypy
        entry: python dev.py types
        language: system
        files: ^src/
        pass_filenames: false
