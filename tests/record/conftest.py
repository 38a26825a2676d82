import os

collect_ignore = [] if os.environ.get("VPROF_TEST_VLLM_MODEL") else ["test_real_vllm.py"]
