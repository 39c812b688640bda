# From the checkout:  docker build --file launch/Dockerfile --tag loratrain:0.1.0 .
# BASE is any Debian or Ubuntu image with Python 3.11 or newer, and its venv module. torch brings its own CUDA libraries.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# torch.compile needs a compiler. The base fixes its version.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# GKE mounts the driver at /usr/local/nvidia, and leaves it to the image to look there for libcuda and nvidia-smi.
ENV PATH=/opt/venv/bin:/usr/local/nvidia/bin:$PATH PYTHONUNBUFFERED=1
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
WORKDIR /opt/loratrain

# The dependencies have a layer of their own, which an edit to the code leaves cached.
COPY requirements.txt .
RUN python3 -m venv /opt/venv \
    && pip install --no-cache-dir "$(grep '^torch==' requirements.txt)" \
    && pip install --no-cache-dir --requirement requirements.txt

# Such as "wandb boto3", for the plugins that you use.
ARG PACKAGES=""
# hadolint ignore=DL3013,SC2086
RUN if [ -n "$PACKAGES" ]; then pip install --no-cache-dir $PACKAGES; fi

COPY . .
RUN pip install --no-cache-dir --no-deps . \
    && useradd --create-home --non-unique --uid 1000 trainer \
    && install --directory --owner trainer /data

USER 1000
WORKDIR /data
ENV HOME=/home/trainer HF_HOME=/data/huggingface LORATRAIN_CACHE=/data/cache
ENTRYPOINT ["loratrain"]
CMD ["--help"]
