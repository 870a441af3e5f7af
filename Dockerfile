FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN make static-binary

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/banlieue /banlieue
USER 65532:65532
ENTRYPOINT ["/banlieue"]
