#!/usr/bin/env bash
# Install, then run `tdyn demo` with these arguments.
set -euo pipefail
root=$(dirname "$0")/..
"$root/scripts/install.sh"
exec "$root/.venv/bin/tdyn" demo "$@"
