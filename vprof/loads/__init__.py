"""What requests got under each load: from /metrics pages, a log's lines or steps, beside the benchmarks' own."""
