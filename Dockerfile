# One image for the broker, the gateway, the webhook and the containers that are added to a pod.
FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/exeat \
 && /opt/exeat/bin/pip install --no-cache-dir "/source[fleet,aws]"

FROM openpolicyagent/opa:1.17.0-static AS opa

FROM python:3.13-slim
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates nftables \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 15001 --user-group --home-dir /var/lib/exeat --create-home exeat \
 # The base image has no bytecode, and a read-only container could never save any.
 && python -m compileall -q -x '/(test|idlelib)/' /usr/local/lib/python3.13
# The broker compiles a team's own Rego with it.
COPY --from=opa /opa /usr/local/bin/opa
COPY --from=build /opt/exeat /opt/exeat
ENV PATH=/opt/exeat/bin:$PATH EXEAT_HOME=/var/lib/exeat
# By number, so that the kubelet can check runAsNonRoot.
USER 15001:15001
WORKDIR /etc/exeat
ENTRYPOINT ["exeat"]
CMD ["--help"]
