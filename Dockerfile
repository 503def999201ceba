# GPU:      docker build -t yolod .
# CPU:      docker build -t yolod:cpu --build-arg DEVICE=cpu .
# resnet50: docker build -t yolod:resnet50 --build-arg MODEL=resnet50 .
# CUDA 12:  docker build -t yolod --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126 .
#
# The wheels contain the CUDA libraries, so the base needs only Python 3.15 with venv. Nothing at
# build time or run time needs a C compiler.
ARG BASE_IMAGE=python:3.15-slim
FROM ${BASE_IMAGE}

ARG DEVICE=cuda
# torch's package index. auto is PyTorch's CPU index, or for CUDA pip's default index, as is "".
ARG TORCH_INDEX=auto
ARG PIP_NO_CACHE_DIR=1
WORKDIR /opt/yolod
COPY constraints.txt .
# torch has its own layer, since it is most of the image and seldom changes.
# 2.14 is its last release that is built for CUDA 12.
RUN case "$TORCH_INDEX,$DEVICE" in \
      auto,cpu) index=https://download.pytorch.org/whl/cpu ;; \
      auto,*) index= ;; \
      */cu126*) index=$TORCH_INDEX; sed -i 's/^torch==.*/torch==2.14.*/' constraints.txt ;; \
      *) index=$TORCH_INDEX ;; \
    esac \
 && python3 -m venv venv \
 && venv/bin/pip install --no-deps -c constraints.txt ${index:+--index-url $index} torch \
 && venv/bin/pip install -c constraints.txt torch
COPY . source
RUN venv/bin/pip install -c constraints.txt ./source && rm -r source

# Loading the model downloads its hub backbone, if any, and caches its OpenVINO conversion.
ARG MODEL=resnet18
ENV YOLOD_MODEL=${MODEL} HF_HOME=/opt/yolod/hub XDG_CACHE_HOME=/opt/yolod/cache
RUN mkdir hub \
 && venv/bin/python -c "from model.engines.factory import load_detector; load_detector('$MODEL', 'cpu', core_count=1, warm_up=False)" \
 && chmod -R a+rX hub cache

# With YOLOD_DEVICE=cuda, a missing --gpus is an error instead of a fallback to the CPU.
ENV PATH=/opt/yolod/venv/bin:$PATH YOLOD_HOST=0.0.0.0 YOLOD_DEVICE=${DEVICE} \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the NVIDIA driver's libraries here, and does not add them to the loader's cache.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
# Converting an uncached model needs a temporary directory, which must work with a read-only root.
ENV TMPDIR=/dev/shm
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=120s \
  CMD ["python", "-c", "import os, sys, http.client as h; c = h.HTTPConnection('127.0.0.1', int(os.environ.get('YOLOD_PORT') or 8000)); c.request('GET', '/healthz'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["yolod"]
CMD ["serve"]
