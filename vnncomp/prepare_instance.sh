#!/usr/bin/env bash
# Compiles the loops with one tiny proof. The instance is not read, since the rules allow no analysis here.
source "$(dirname "$0")/common.sh"
expect "v1 CATEGORY ONNX VNNLIB" 4 "$@"

exec "$propc" certify "$root/examples/controller.prop" --model "$root/examples/controller.onnx"
