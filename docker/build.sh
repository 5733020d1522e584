#!/usr/bin/env bash
# Usage: docker/build.sh docker|buildah cpu|gpu NAME:TAG. docs/deployment.md explains BASE, CA_FILE and PIP_CONF.
set -euo pipefail

command -v "$1" >/dev/null || { echo "Start Docker, or install buildah and bubblewrap." >&2; exit 1; }
build=("$1" build)
# Only Docker's format keeps the health check.
[[ $1 == buildah ]] && build+=(--layers --format docker --isolation chroot)
exec "${build[@]}" -f docker/Dockerfile ${BASE:+--build-arg "BASE=$BASE"} \
    ${CA_FILE:+--secret "id=ca.crt,src=$CA_FILE"} ${PIP_CONF:+--secret "id=pip.conf,src=$PIP_CONF"} \
    --target "$2" -t "$3" .
