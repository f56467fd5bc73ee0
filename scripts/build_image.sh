#!/bin/sh
# Builds docker/Dockerfile as the image "tensord" with no container engine and no registry: the base
# comes from debootstrap and the wheels from a local folder. Needs root, buildah and debootstrap.
#
# Usage: build_image.sh FOLDER. The base and the wheels stay in FOLDER for the next run.
set -eu

mkdir -p "$1"
work=$(realpath "$1")
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

store() { buildah --root "$work/storage" --runroot "$work/run" --storage-driver vfs "$@"; }

if [ ! -d "$work/base" ]; then
    rm -rf "$work/base.partial"
    debootstrap --variant=minbase --include=python3,python3-venv,gcc,libc6-dev bookworm "$work/base.partial" \
        ${DEBIAN_MIRROR:-}
    mv "$work/base.partial" "$work/base"
fi

if ! store inspect --type image tensord-base >/dev/null 2>&1; then
    rm -f "$work"/base/var/cache/apt/archives/*.deb
    container=$(store from scratch)
    store add --quiet "$container" "$work/base" /
    store config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    store commit --quiet --rm --format docker "$container" tensord-base
fi

"$python" - >"$work/requirements.txt" <<'PYTHON'
import pathlib, tomllib
project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())
needed = project["project"]["dependencies"] + project["project"]["optional-dependencies"]["cluster"]
print(*project["build-system"]["requires"], *needed, sep="\n")
PYTHON
# 3.11 is bookworm's Python.
"$python" -m pip download --quiet --dest "$work/wheels" --python-version 3.11 --only-binary :all: \
    --requirement "$work/requirements.txt"

store rmi tensord >/dev/null 2>&1 || true
# The OCI format has no health check.
store build --isolation chroot --pull-never --format docker --volume "$work/wheels:/wheels:ro" \
    --build-arg BASE=tensord-base --build-arg PIP_OPTIONS="--quiet --no-index --find-links /wheels" \
    --file docker/Dockerfile --tag tensord .
