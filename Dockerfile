# The image of runtime and kctl. docs/guide-production.md says how to run it.
FROM --platform=$BUILDPLATFORM golang:1.26-alpine AS build
ARG TARGETOS TARGETARCH
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/go/pkg/mod --mount=type=cache,target=/root/.cache/go-build \
    CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath -ldflags='-s -w' -o /out/ ./cmd/...

# Alpine has the certificates for models' APIs, a shell for agents' commands, and wget for the health check.
FROM alpine:3.22
RUN adduser -D -H -u 65532 -h /var/lib/keel/home keel && install -d -o keel -g keel -m 700 /var/lib/keel /srv/keel
COPY --from=build /out/ /usr/local/bin/

# The user is a number, so that Kubernetes can tell that it is not root.
USER 65532:65532
WORKDIR /srv/keel
VOLUME /var/lib/keel
ENV HOME=/var/lib/keel/home KEEL_DATA=/var/lib/keel/store KEEL_HTTP=0.0.0.0:8420 KEEL_STOP_GRACE=50s KEEL_LOG_JSON=true
EXPOSE 8420
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["wget", "-q", "-O", "/dev/null", "http://127.0.0.1:8420/readyz"]
ENTRYPOINT ["runtime"]
