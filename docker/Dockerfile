# docker build -f docker/Dockerfile --target server .     (or --target worker)
ARG BASE=debian:12-slim

FROM $BASE AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/gpufleet
ENV PATH=/opt/gpufleet/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY . /usr/src/gpufleet
# The tested versions. pip takes no extras in a constraint.
RUN sed 's/\[.*\]//' /usr/src/gpufleet/requirements.txt > /opt/gpufleet/constraints.txt

FROM base AS server
RUN pip install -c /opt/gpufleet/constraints.txt "/usr/src/gpufleet[server]" \
    && useradd --uid 10001 --create-home --home-dir /data gpufleet
USER gpufleet
WORKDIR /data
ENV GPUFLEET_HOME=/data/server
VOLUME /data
EXPOSE 8400
CMD ["gpufleet", "server", "--host", "0.0.0.0"]

# torch's wheels bring CUDA with them, and the container toolkit brings the driver.
FROM base AS worker
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc git libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10002 --create-home fleet-jobs
# For another build of torch than the default one: the index that has it, and its version if not the tested one.
ARG TORCH_INDEX=""
ARG TORCH_VERSION=""
RUN if [ -n "$TORCH_VERSION" ]; then sed -i "s/^torch==.*/torch==$TORCH_VERSION/" /opt/gpufleet/constraints.txt; fi \
    && if [ -n "$TORCH_INDEX" ]; then \
        pip install -c /opt/gpufleet/constraints.txt --no-deps --index-url "$TORCH_INDEX" torch; \
    fi \
    && pip install -c /opt/gpufleet/constraints.txt "/usr/src/gpufleet[worker,train,notebook]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /data /home/fleet-jobs
ENTRYPOINT ["gpufleet", "worker", "--home", "/data/worker", "--run-as", "fleet-jobs"]
