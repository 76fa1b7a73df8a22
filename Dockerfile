# One image for GPUs and CPUs: `docker build -t giou-rcnn .`
# CUDA's libraries come with torch, so any Debian or Ubuntu base serves.
ARG BASE_IMAGE=debian:bookworm-slim
FROM ${BASE_IMAGE}

# Triton compiles its launchers with gcc as it runs, and torch.compile builds CPU kernels with g++.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ gcc libc6-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/giou_rcnn
COPY .python-version pyproject.toml requirements.lock ./
COPY tools/create_env.sh tools/install_python.py tools/
# Bytecode is compiled here, since the user who runs the image cannot write it.
RUN tools/create_env.sh /opt/venv --compile-bytecode --requirements pyproject.toml pip \
    && rm -rf /root/.cache
ENV PATH=/opt/venv/bin:$PATH

COPY README.md ./
COPY configs configs
COPY giou_rcnn giou_rcnn
RUN pip install --no-deps --build-constraint requirements.lock . \
    && giou-rcnn install-detectron2 \
    && python -m compileall -q /opt/venv/lib/python*/site-packages/detectron2 \
    && rm -rf /root/.cache

# The mount points. Open to all, so that `docker run --user` works with any id.
RUN useradd --create-home --uid 1000 trainer \
    && install -d -m 1777 /data /output /cache
# With GIOU_RCNN_EXPECT_GPU, a forgotten `--gpus` is refused instead of training on the CPU for days.
ENV GIOU_RCNN_EXPECT_GPU=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    DETECTRON2_DATASETS=/data \
    XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    FVCORE_CACHE=/cache/detectron2 \
    NUMBA_CACHE_DIR=/cache/numba \
    MPLCONFIGDIR=/cache/matplotlib \
    TRITON_CACHE_DIR=/cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    USER=trainer
USER trainer
# The default OUTPUT_DIR, ./output, is then the mount.
WORKDIR /
ENTRYPOINT ["giou-rcnn", "train"]
CMD ["--help"]
