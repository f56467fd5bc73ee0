# From the repository's root:
#   docker build -f docker/Dockerfile -t tensord .
#   docker build -f docker/Dockerfile -t tensord:gpu --target gpu .
#   docker build -f docker/Dockerfile -t tensord:head --target head .    # with etcd, for --head

# Any glibc image with useradd, and Python 3.10 or later with its venv module. It needs apt-get or
# a C compiler too.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# The delta codec is compiled here. The image gets the library and no compiler.
RUN command -v cc || (apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev)
# For a build with no network, such as "--no-index --find-links /wheels".
ARG PIP_OPTIONS=
COPY LICENSE README.md hatch_build.py pyproject.toml /src/
COPY client /src/client
COPY server /src/server
RUN python3 -m venv /opt/tensord \
 && /opt/tensord/bin/pip install --no-cache-dir ${PIP_OPTIONS} '/src[cluster]' \
 && /opt/tensord/bin/python -c 'from tensord._common import kernels; assert kernels.best'

FROM build AS build-gpu
ARG PIP_OPTIONS=
ARG GPU_EXTRA=gpu
RUN /opt/tensord/bin/pip install --no-cache-dir ${PIP_OPTIONS} "/src[${GPU_EXTRA}]"

FROM ${BASE} AS runtime
RUN groupadd --gid 10001 tensord \
 && useradd --uid 10001 --gid 10001 --home-dir /var/lib/tensord --shell /usr/sbin/nologin tensord \
 && install -d -o 10001 -g 10001 -m 755 /run/tensord \
 && install -d -o 10001 -g 10001 -m 700 /var/lib/tensord
COPY docker/healthcheck.py /usr/local/lib/tensord-healthcheck.py
# These addresses are beyond loopback, so the server starts only with a token, or with --insecure.
ENV PATH=/opt/tensord/bin:/usr/local/bin:/usr/bin:/bin \
    TENSORD_LISTEN=0.0.0.0:7465 \
    TENSORD_HTTP=0.0.0.0:7466 \
    TENSORD_DIRECT_PORT=7467 \
    TENSORD_SOCKET=/run/tensord/socket
EXPOSE 7465 7466 7467
USER 10001:10001
# Nothing answers until a snapshot is restored, which can take minutes.
HEALTHCHECK --interval=10s --timeout=8s --start-period=10m \
    CMD ["python3", "-I", "-S", "/usr/local/lib/tensord-healthcheck.py"]
ENTRYPOINT ["tensord"]
CMD ["serve"]

# The driver comes from the host, through the NVIDIA Container Toolkit.
FROM runtime AS gpu
COPY --from=build-gpu /opt/tensord /opt/tensord
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    CUPY_CACHE_DIR=/tmp/cupy

FROM runtime AS head
USER root
RUN apt-get update && apt-get install --yes --no-install-recommends etcd-server \
 && rm -rf /var/lib/apt/lists/*
USER 10001:10001
COPY --from=build /opt/tensord /opt/tensord

FROM runtime AS cpu
COPY --from=build /opt/tensord /opt/tensord
