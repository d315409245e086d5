# A GPU worker. This file has not been built or run. From the repository's root:
#   docker build -f examples/cluster/Dockerfile -t trtstack-worker .
#   docker run --gpus all -p 127.0.0.1:8000:8000 -v "$PWD/engine:/engine:ro" \
#     -e TRTSTACK_API_KEY -e TRTSTACK_KV_STORE trtstack-worker
ARG CUDA_VERSION=13.0.1

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-dev python3-venv
RUN python3 -m venv /opt/trtstack
COPY . /source
# An image build sees no GPU, so the default, AUTO, would leave the CUDA back end out.
RUN /opt/trtstack/bin/pip install --no-cache-dir '/source[cuda,serve]' \
      -C cmake.define.TRTSTACK_CUDA=ON

# The CUDA runtime is linked statically, and NCCL comes from its wheel.
FROM nvidia/cuda:${CUDA_VERSION}-base-ubuntu24.04
RUN apt-get update && apt-get install -y --no-install-recommends python3 \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --create-home worker
COPY --from=build /opt/trtstack /opt/trtstack
ENV PATH=/opt/trtstack/bin:$PATH
USER worker
EXPOSE 8000
# Every interface of the container; `docker run -p` decides who can reach it.
ENTRYPOINT ["trtstack", "serve", "/engine", "--host", "0.0.0.0", "--served-model-name", "model"]
