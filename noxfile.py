"""What the Makefile's commands need. Each entry is made again only when its steps or its inputs change."""

import os
from pathlib import Path

import nox

PROJECT = "pyproject.toml setup.py constraints.txt service/kernels/*"
EXPORTER = "model_zoo/ap2zoo/**/*.py service/ap2serve/bundle/*.py tests/zoo/tiny_vit.py"
# Only the environments that use the CUDA kernels download nvcc and build them.
PIP, PIP_CUDA = (f"AP2_BUILD_CUDA={cuda} pip install -c constraints.txt" for cuda in (0, 1))
PIP_INTO = "pip install --no-deps --no-compile --upgrade --target"
FOLDERS = {}


def entry(name, folder, *steps, inputs=PROJECT, using=None):
    """A virtual environment in `folder`, or what the shell's `steps` put there `using` another entry's."""
    FOLDERS[name] = Path(folder).absolute()

    @nox.session(name=name, python=False, default=False, requires=[using] if using else [])
    def update(session):
        files = sorted(file for pattern in inputs.split() for file in Path().glob(pattern) if file.is_file())
        wanted = repr([str(FOLDERS[name]), steps, [(str(file), file.stat().st_mtime) for file in files]])
        stamp = Path(folder, ".installed")
        if stamp.exists() and stamp.read_text() == wanted:
            return
        stamp.unlink(missing_ok=True)
        if not using:
            session.run(os.environ.get("PYTHON", "python3"), "-m", "venv", folder)
        for step in steps:
            session.run("sh", "-c", step, env={"PATH": f"{FOLDERS[using or name]}/bin:{os.environ['PATH']}"})
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.write_text(wanted)


# fmt: off
entry("cpu", ".venv-cpu", f"{PIP} -e '.[cpu]'")
entry("gpu", ".venv-gpu", f"{PIP_CUDA} -e '.[gpu]'")
entry("dev", ".venv", f"{PIP} -e '.[cpu,zoo,dev]'")
entry("gpu-dev", ".venv-gpu-dev", f"{PIP_CUDA} -e '.[gpu,zoo,dev]'")
# With no torch, which shows that Ray needs none.
entry("cluster", ".venv-cluster", f"{PIP} -e '.[cpu,ray]' flask flask-cors httpx 'moto[s3]' psutil pytest")
# onnxruntime-gpu without NVIDIA's libraries.
entry("stand-in", ".venv-stand-in", f"{PIP_CUDA} -e . onnxruntime-gpu httpx httpx2 pytest scipy")
entry("deploy", ".venv-deploy",
      f"{PIP} -e '.[cpu,review]' cloudcoil-models-prometheus-operator httpx pytest pyyaml", f"{PIP} --no-deps kserve")
# Every dependency at its declared lower bound.
entry("oldest", ".venv-oldest",
      r"""grep -oE '"[a-z0-9-]+(\[[a-z,]+\])?>=[0-9.]+' pyproject.toml """
      r"""| sed -E 's/"|\[.*\]//g; s/>=/==/; /setuptools/d' > .venv-oldest/constraints.txt""",
      "AP2_BUILD_CUDA=0 pip install -c .venv-oldest/constraints.txt -e '.[cpu,zoo,timm,dev]'")
entry("kserve", ".venv-client-kserve", "pip install --no-compile kserve==0.21.0", inputs="")
# The pip that comes with Python 3.11 cannot resolve MLServer's dependencies.
entry("mlserver", ".venv-client-mlserver",
      "pip install --upgrade pip", "pip install --no-compile mlserver==1.7.1 uvloop==0.21.0", inputs="")
entry("peers", ".venv-peers",
      "pip install --upgrade pip", "pip install -r benchmarks/speed/peers/requirements.txt",
      "pip install --no-deps baal==2.1.0", inputs="benchmarks/speed/peers/requirements.txt")

# tests/timm/sitecustomize.py says why these stay out of .venv.
entry("timm", "build/timm",
      "rm -rf build/timm", f"{PIP_INTO} build/timm timm==1.0.32 torchvision==0.28.0",
      "cp tests/timm/sitecustomize.py build/timm", inputs="tests/timm/sitecustomize.py", using="dev")
# laplace-torch declares torchvision, which it does not need here.
entry("laplace", "build/laplace",
      f"{PIP_INTO} build/laplace laplace-torch==0.5.1 curvlinops-for-pytorch==3.0.1 backpack-for-pytorch einconv "
      "einops lightning-utilities linear-operator opt-einsum torchmetrics unfoldNd", inputs="", using="dev")
entry("statsmodels", "build/statsmodels", f"{PIP_INTO} build/statsmodels statsmodels==0.15.0", inputs="", using="dev")
entry("fuzzers", ".venv/fuzzers", f"{PIP} -r benchmarks/serving/requirements.txt",
      inputs="constraints.txt benchmarks/serving/requirements.txt", using="dev")
entry("deploy-tools", "build/deploy-tools",
      "rm -rf build/deploy-tools",
      '"${CONDA:-micromamba}" create --yes --prefix "$PWD/build/deploy-tools" --file tests/deploy/environment.yaml',
      inputs="tests/deploy/environment.yaml", using="deploy")
entry("stand-in-libraries", ".venv-stand-in/stand-in", "python tests/cuda_stand_in/build.py .venv-stand-in/stand-in",
      inputs=f"{PROJECT} tests/cuda_stand_in/build.py tests/cuda_stand_in/libraries/*", using="stand-in")
entry("tiny-vit", "build/tiny-vit", "rm -rf build/tiny-vit", "python -m tests.zoo.tiny_vit build/tiny-vit",
      inputs=f"{PROJECT} {EXPORTER}", using="dev")
entry("tiny-backbones", "build/tiny-backbones",
      "rm -rf build/tiny-backbones", "python -m benchmarks.speed.gpu.backbones build/tiny-backbones",
      inputs=f"{PROJECT} {EXPORTER} benchmarks/speed/gpu/backbones.py", using="dev")
entry("speed", "build/speed", "python -m benchmarks.speed.bundles", inputs=f"{PROJECT} {EXPORTER}", using="dev")
