# Sourced by the three scripts. The variable PROPC names another installation than install_tool.sh's.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
propc=${PROPC:-$root/.venv/bin/propc}

# expect USAGE COUNT ARGUMENTS...
expect() {
    if [[ $(($# - 2)) -ne $2 || ${3:-} != v1 ]]; then
        echo "usage: $(basename "$0") $1" >&2
        exit 2
    fi
}
