#!/bin/sh
# Records cpu-start.nsys-rep: a real start of vLLM's CPU build, with random weights and a cold compile cache.
# Usage: record_cpu_start.sh MODEL_FOLDER, with vllm and nsys on PATH.
# A report holds the environment, the host name and paths, so run this where those are fit to share.
set -eu
model=$1
log=$(mktemp)
bare() {
    env -i PATH="$PATH" HOME="$HOME" LANG=C.UTF-8 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 \
        VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1 "$@"
}

# Calls under 20 ms are left out, to keep the report small. nsys ends the server when the session is shut down.
bare nsys profile --session-new cpu-start -o cpu-start -f true -t nvtx,osrt --osrt-threshold 20000000 \
    --sample none --cpuctxsw none \
    vllm serve "$model" --load-format dummy --host 127.0.0.1 --max-model-len 512 \
    --kv-cache-memory-bytes 134217728 >"$log" 2>&1 &
recorder=$!
until grep -q "Application startup complete" "$log"; do
    kill -0 "$recorder" 2>/dev/null || { cat "$log"; exit 1; }
    sleep 1
done
bare nsys stop --session cpu-start
bare nsys shutdown --session cpu-start --kill sigterm || true
