#!/bin/sh
# Records vllm-cpu-benchmarks/: `vllm bench serve` at four concurrencies against vLLM's CPU build, with random weights.
# usage: record_cpu_benchmarks.sh MODEL_FOLDER OUTPUT_FOLDER, with vllm on PATH. The results hold the model's path.
set -e
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 VLLM_HOST_IP=127.0.0.1
vllm serve "$1" --load-format dummy --enforce-eager --host 127.0.0.1 --kv-cache-memory-bytes 268435456 \
  --max-num-seqs 4 --no-enable-prefix-caching > /dev/null 2>&1 &
server=$!
trap 'kill $server' EXIT
for concurrency in 1 2 4 16; do
  vllm bench serve --model "$1" --ready-check-timeout-sec 300 --num-warmups 2 --ignore-eos --dataset-name random \
    --random-input-len 600 --random-output-len 40 --random-range-ratio 0.3 --max-concurrency $concurrency \
    --num-prompts $((8 + 2 * concurrency)) --save-result --save-detailed --result-dir "$2" \
    --result-filename concurrency-$concurrency.json
  gzip -n "$2/concurrency-$concurrency.json"
done
