# The image of an init container, which copies the static binary into the engine's pod.
FROM golang:1.26 AS build
ARG VERSION=dev
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -ldflags "-s -w -X main.version=$VERSION" -o /bucketwarm ./cmd/bucketwarm

FROM busybox:1.37
COPY --from=build /bucketwarm /usr/local/bin/bucketwarm
USER 65532:65532
ENTRYPOINT ["bucketwarm"]
