#!/usr/bin/env bash
# Installs what an image needs, without the package: every reader and bucket, and the extras given as arguments.
set -euo pipefail
cd "$(dirname "$0")/.."
python - arrayrecord gcs hf parquet s3 sentencepiece tiktoken wandb "$@" > requirements.txt <<'END'
import sys, tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
print(*project["dependencies"], *(x for extra in sys.argv[1:] for x in project["optional-dependencies"][extra]), sep="\n")
END
python -m pip install --quiet -c constraints.txt -r requirements.txt
rm requirements.txt
