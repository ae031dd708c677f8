# torch's wheels bring the CUDA libraries, so the host needs only a driver and the NVIDIA Container Toolkit.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers at run time, which takes a C compiler.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/vlm-finetune
COPY constraints.txt pyproject.toml README.md LICENSE ./
COPY recipes recipes
COPY vlm_finetune vlm_finetune

# The small extras are always installed. EXTRAS adds large ones, with commas: any of deepspeed, liger, linear-attention
# and nemo. NeMo brings its own, older Lightning.
ARG EXTRAS=""
RUN case "$EXTRAS" in *nemo*) sed -i '/^lightning==/d' constraints.txt ;; esac \
    && pip install --no-cache-dir --constraint constraints.txt \
        ".[boxes,endpoint,gguf,pdf,schema,serve,video${EXTRAS:+,$EXTRAS}]"

RUN useradd --create-home --uid 1000 trainer \
    && install -d -o trainer /work /home/trainer/.cache
USER 1000
WORKDIR /work
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

ENTRYPOINT ["python", "-m", "vlm_finetune"]
