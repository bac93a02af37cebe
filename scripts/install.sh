#!/usr/bin/env bash
# Install tdyn into .venv. With `dev`, also what the checks need.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
"$python" -c 'import sys; sys.exit(None if sys.version_info >= (3, 15) else "tdyn needs Python 3.15 or later: set PYTHON to one")'
[ -x .venv/bin/pip ] || "$python" -m venv .venv
stamp=.venv/installed-${1:-base}.toml
if ! cmp -s pyproject.toml "$stamp"; then
  echo "Installing tdyn and its dependencies into .venv"
  .venv/bin/python -m pip install --editable ".${1:+[$1]}"
  cp pyproject.toml "$stamp"
fi
