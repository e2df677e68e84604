# shellcheck shell=bash
# Shared by the scripts that run inside the containers.
set -euo pipefail
PATH=/opt/testbed/node:$PATH

die() {
    echo "testbed: $HOSTNAME: $*" >&2
    exit 1
}

# wait_for WHAT COMMAND…: repeat the command until it succeeds.
wait_for() {
    local what=$1 deadline=$((SECONDS + ${TESTBED_PATIENCE:-90}))
    shift
    until "$@" >/dev/null 2>&1; do
        if ((SECONDS > deadline)); then
            tail -n 15 /var/log/slurm/*.log >&2 || true
            die "gave up waiting for $what"
        fi
        sleep 0.1
    done
}

listening() { (: <"/dev/tcp/$1/$2") 2>/dev/null; }
