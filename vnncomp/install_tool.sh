#!/usr/bin/env bash
# Installs propc in the clone's .venv. The variable PYTHON names an interpreter of version 3.14 or later.
source "$(dirname "$0")/common.sh"
expect "v1" 1 "$@"

"${PYTHON:-python3}" -m venv "$root/.venv"
"$root/.venv/bin/pip" install --editable "$root"
