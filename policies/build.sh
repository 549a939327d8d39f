#!/bin/sh
# Build the constitution to WASM with `opa` 1.17, into the given file (default: constitution.wasm, here).
set -eu
out=$(realpath "${1:-$(dirname "$0")/constitution.wasm}")
bundle=$(mktemp)
trap 'rm -f "$bundle"' EXIT
cd "$(dirname "$0")"
opa build --target wasm --entrypoint acc/decision --entrypoint acc/valid_pattern --output "$bundle" constitution.rego
tar --extract --gzip --absolute-names --to-stdout --file "$bundle" /policy.wasm > "$out"
