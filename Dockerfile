# This image has never been built or run. docs/unattended.md has the commands.
# PyTorch's wheels carry CUDA's libraries, so the host needs only NVIDIA's driver and container toolkit.

FROM python:3.11-slim AS build
ARG EXTRAS=""
RUN python -m venv /opt/chain-client
WORKDIR /source
COPY . .
RUN /opt/chain-client/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.11-slim
COPY --from=build /opt/chain-client /opt/chain-client
RUN useradd --uid 1000 --create-home --home-dir /data trainer
ENV PATH=/opt/chain-client/bin:$PATH
USER trainer
WORKDIR /data
# Checkpoints and downloaded models.
VOLUME /data
ENTRYPOINT ["chain-client"]
CMD ["train"]
