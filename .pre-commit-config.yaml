# The linters of .ci/run. They come from the .venv that ./run.sh makes, so both use one version.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: lint-imports
        name: imports point one way
        entry: .venv/bin/lint-imports
        language: system
        files: ^oneflow_face/.*\.py$
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        types: [python]
        pass_filenames: false
