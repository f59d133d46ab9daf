# From the repository's root, after `make archive`:
#   docker build -f deploy/Dockerfile -t servekit .
#   docker build -f deploy/Dockerfile -t servekit:gpu --build-arg VARIANT=gpu .
# tests/e2e/test_container.py runs these steps outside a container, so keep them to plain shell.
FROM python:3.11-slim-bookworm

# TorchServe runs procps' kill, and tini reaps the children of killed workers.
RUN apt-get update && apt-get install -y --no-install-recommends default-jre-headless procps tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home servekit \
    && install -d -o servekit /opt/servekit /srv/servekit
USER 10001

ARG VARIANT=cpu
ARG EXTRAS=s3,kafka
ARG CPU_TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /opt/servekit
COPY --chown=10001 pyproject.toml constraints.txt README.md config.properties deploy/install.sh ./
COPY --chown=10001 servekit servekit
COPY --chown=10001 deploy/server deploy/server
COPY --chown=10001 handlers handlers
COPY --chown=10001 models models
COPY --chown=10001 loadtests/locustfile.py loadtests/
RUN sh install.sh
# GKE mounts the driver in /usr/local/nvidia, and sets no variable.
ENV PATH=/opt/servekit/venv/bin:$PATH:/usr/local/nvidia/bin
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

WORKDIR /srv/servekit
COPY --chown=10001 config.properties loadtests/locustfile.py ./
COPY --chown=10001 model_store model_store
EXPOSE 8080 8082
ENTRYPOINT ["tini", "--"]
CMD ["servekit", "serve", "--host", "0.0.0.0", "--metrics-host", "0.0.0.0", "--show-log"]
