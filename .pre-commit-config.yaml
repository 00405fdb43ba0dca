# Uses the tools of the active environment (scripts/test.sh makes one), so hooks and CI run the same versions.
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff check, entry: ruff check --fix, language: system, types: [python]}
      - {id: format, name: ruff format, entry: ruff format, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: mypy, language: system, files: ^src/, pass_filenames: false}
      - {id: imports, name: import rules, entry: lint-imports, language: system, files: ^src/, pass_filenames: false}
