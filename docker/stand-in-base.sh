#!/bin/bash
# For buildah on a machine that reaches Debian's packages but no image registry: an image like debian:12-slim.
# Usage: stand-in-base.sh IMAGE
set -euo pipefail
image=${1:?Name the image to make.}
for program in buildah mmdebstrap; do
    command -v $program > /dev/null || { echo "$program is missing: apt-get install $program" >&2; exit 1; }
done
folder=$(mktemp -d)
container=$(buildah from scratch)
trap 'rm -r "$folder"; buildah rm "$container" > /dev/null' EXIT

mmdebstrap --variant=minbase --hook-dir=/usr/share/mmdebstrap/hooks/merged-usr \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
    --dpkgopt='path-exclude=/usr/share/info/*' --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    bookworm "$folder/root.tar"
buildah add --quiet "$container" "$folder/root.tar" /
buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
buildah commit --quiet "$container" "$image"
