# From the repository's root:
#   docker build -f docker/Dockerfile -t ap2serve:0.2.0 .
#   docker build -f docker/Dockerfile -t ap2serve:0.2.0-gpu --target gpu .
# The secret `pip.conf` and the secret `ca.crt` are optional: see docs/deployment.md.
ARG BASE=docker.io/library/debian:12.15-slim
ARG LICENCES="MIT AND MIT-CMU AND Apache-2.0 AND BSD-3-Clause AND PSF-2.0 AND MPL-2.0 AND LGPL-3.0-only AND LGPL-3.0-or-later AND LicenseRef-Debian"

FROM ${BASE} AS base
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3 tini \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/*


FROM base AS toolchain
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends g++ python3-venv \
 && python3 -m venv /opt/tools
ENV PATH=/opt/tools/bin:$PATH \
    PIP_CONSTRAINT=/src/constraints.txt \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY pyproject.toml constraints.txt docker/install-dependencies.sh ./

# ap2serve is installed under /staged, to become a small layer of its own on top of its dependencies.
# Its build may skip the kernels, so `test` makes their absence an error here.
FROM toolchain AS cpu-build
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf \
    --mount=type=secret,id=ca.crt,target=/etc/ssl/certs/ca-certificates.crt \
    ./install-dependencies.sh cpu \
 && pip install setuptools
COPY . .
RUN AP2_BUILD_CUDA=0 pip wheel --no-deps --no-build-isolation . \
 && pip --python /opt/ap2/bin/python install --no-deps --no-warn-script-location --root /staged ap2serve-*.whl \
 && test -f /staged/opt/ap2/lib/python3*/site-packages/ap2serve/backend/_cpu.abi3.so

# CUDA, cuDNN and nvcc are NVIDIA's pip packages. The driver comes from the host.
FROM toolchain AS gpu-build
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf \
    --mount=type=secret,id=ca.crt,target=/etc/ssl/certs/ca-certificates.crt \
    ./install-dependencies.sh gpu \
 && pip install setuptools nvidia-cuda-nvcc nvidia-cuda-cccl
COPY . .
RUN pip wheel --no-deps --no-build-isolation . \
 && pip --python /opt/ap2/bin/python install --no-deps --no-warn-script-location --root /staged ap2serve-*.whl \
 && test -f /staged/opt/ap2/lib/python3*/site-packages/ap2serve/backend/_cpu.abi3.so \
 && test -f /staged/opt/ap2/lib/python3*/site-packages/ap2serve/backend/_cuda.abi3.so


FROM base AS server
# docs/deployment.md says which part is under which.
ARG LICENCES
LABEL org.opencontainers.image.title=ap2serve \
      org.opencontainers.image.description="An inference server for image classifiers that says how sure it is" \
      org.opencontainers.image.licenses="${LICENCES}"
# A folder mounted on /models hides the built-in model. A new volume on /store takes that folder's owner.
RUN useradd --uid 10001 --user-group --no-log-init --home-dir /tmp --shell /usr/sbin/nologin ap2 \
 && mkdir /models \
 && install -d -o ap2 -g ap2 /store \
 && ln -s "/opt/ap2/lib/$(py3versions --default)/site-packages/ap2models/fashion-mnist" /models/
COPY --chmod=644 docker/healthcheck.py /opt/healthcheck.py
ENV PATH=/opt/ap2/bin:$PATH \
    AP2_HOST=0.0.0.0 \
    AP2_PORT=8000 \
    AP2_MODELS=/models
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python3", "-IS", "/opt/healthcheck.py"]
# As process 1, Python would ignore a SIGTERM that came before it had set its handler.
ENTRYPOINT ["tini", "--", "ap2"]
CMD ["serve"]

FROM server AS gpu
ARG LICENCES
LABEL org.opencontainers.image.licenses="${LICENCES} AND LicenseRef-NVIDIA-Proprietary"
COPY --from=gpu-build /opt/ap2 /opt/ap2
COPY --from=gpu-build /staged/opt/ap2 /opt/ap2
# `cuda` refuses to start without a GPU. Some clusters mount the driver in /usr/local/nvidia.
ENV AP2_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# Last, so that it is the default.
FROM server AS cpu
COPY --from=cpu-build /opt/ap2 /opt/ap2
COPY --from=cpu-build /staged/opt/ap2 /opt/ap2
ENV AP2_DEVICE=cpu
