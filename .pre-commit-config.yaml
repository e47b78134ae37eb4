# The checks of `make lint`, by the same tools. Run `make install-extras`, then `pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      # These two read the whole package, since a change in one file can break another.
      - id: lint-imports
        name: lint-imports
        entry: .venv/bin/lint-imports --no-logo --no-cache
        language: system
        files: ^(rollout_service/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(rollout_service/.*\.py|pyproject\.toml)$
        pass_filenames: false
