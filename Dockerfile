# For GPU jobs. The CUDA libraries come from conda-forge, so any Debian or Ubuntu base serves.
#   docker build -t giou-rcnn .
#   docker build -t giou-rcnn:cpu --build-arg VARIANT=cpu .
ARG BASE_IMAGE=debian:bookworm-slim
FROM ${BASE_IMAGE}

ARG VARIANT=cuda
ARG CUDA_VERSION=12.9

RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/giou_rcnn
COPY environment.yml ./
COPY tools/create_env.sh tools/install_with_rattler.py tools/
# A build sees no GPU driver, so the solver is told which CUDA to expect.
RUN case "$VARIANT" in cuda) cuda="$CUDA_VERSION" ;; cpu) cuda="" ;; \
        *) echo "VARIANT must be cuda or cpu" >&2; exit 1 ;; esac \
    && CONDA_OVERRIDE_CUDA="$cuda" tools/create_env.sh /opt/conda \
    && rm -rf /root/.cache
ENV PATH=/opt/conda/bin:$PATH
RUN [ "$VARIANT" = cpu ] || python -c "import sys, torch; from detectron2 import _C; \
sys.exit(0 if torch.version.cuda and _C.has_cuda() else 'The CUDA build got a CPU-only torch or Detectron2')"

COPY pyproject.toml README.md ./
COPY configs configs
COPY giou_rcnn giou_rcnn
RUN pip install --no-cache-dir --no-deps --no-build-isolation .

# The mount points. Open to all, so that `docker run --user` works with any id.
RUN useradd --create-home --uid 1000 trainer \
    && install -d -m 1777 /data /output /cache
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    DETECTRON2_DATASETS=/data \
    HF_HOME=/cache/huggingface \
    FVCORE_CACHE=/cache/detectron2 \
    NUMBA_CACHE_DIR=/cache/numba \
    MPLCONFIGDIR=/cache/matplotlib \
    USER=trainer
USER trainer
# The default OUTPUT_DIR, ./output, is then the mount.
WORKDIR /
ENTRYPOINT ["giou-rcnn", "train"]
CMD ["--help"]
