"""Every version of every built-in model, and its graphs."""

from importlib.resources import files
from pathlib import Path

from ap2serve.bundle.files import find_bundles

BUNDLES = {f"{path.parent.name}-{path.name}": path for path in find_bundles(Path(files("ap2models")))}


def graphs_like(pattern):
    """Pairs of a key of BUNDLES and a graph's name."""
    return [
        (name, file.stem) for name, path in BUNDLES.items() for file in sorted(path.glob(f"{pattern}.onnx"))
    ]
