#!/bin/sh
# Makes /opt/ap2, with what ap2serve, the given extra and `review` need. It reads no source, so its layer stays cached.
set -eu
python3 - "$1" > requirements.txt <<'PYTHON'
import pathlib, sys, tomllib
project = tomllib.loads(pathlib.Path("pyproject.toml").read_text("utf-8"))["project"]
extras = project["optional-dependencies"]
print(*project["dependencies"], *extras[sys.argv[1]], *extras["review"], sep="\n")
PYTHON
python3 -m venv --without-pip /opt/ap2
pip --python /opt/ap2/bin/python install --only-binary :all: -r requirements.txt

# Python's module holds a whole onnxruntime. This second copy is for C programs.
rm -f /opt/ap2/lib/python3*/site-packages/onnxruntime/capi/libonnxruntime.so.*
