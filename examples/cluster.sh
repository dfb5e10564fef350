#!/usr/bin/env bash
# A disaggregated cluster of three commands, as it would run on three machines. Ctrl-C stops it.
# On one machine, `ekiden serve MODEL --prefill 1 --decode 1` does the same.
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
config=$(dirname "$0")/cluster.yaml

trap 'kill $(jobs -p)' INT TERM
ekiden disaggregated --config "$config" &
ekiden serve "$model" --config "$config" --port 0 --server_role CONTEXT &
ekiden serve "$model" --config "$config" --port 0 --server_role GENERATION &
until wait; do :; done # a signal interrupts `wait`
