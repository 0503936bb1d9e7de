#!/usr/bin/env bash
# Answers one instance in RESULT_FILE. No setting depends on the category.
source "$(dirname "$0")/common.sh"
expect "v1 CATEGORY ONNX VNNLIB RESULT_FILE TIMEOUT" 6 "$@"

exec "$propc" vnncomp -- "$3" "$4" "$5" "$6"
