"""Every threshold by which vprof judges a run."""

# Stalls
STALL_TIMES_USUAL = 5.0
STALL_EXCESS_MS = 100.0

# The late rank
LATE_WAIT_SHARE = 0.6  # the late rank's wait, at most, over the others' mean
LATE_GAP_OF_BUSY = 0.04
LATE_IN_STEPS = 0.75
LATE_CAUSE_EXPLAINS = 0.4  # of the others' extra wait
MORE_WORK = 0.02  # more thread blocks than the others

# Traces
KERNELS_LOST = 0.01  # of the work launched, not counting the capture's end
KERNELS_LOST_AT_END = 0.2
GRAPHS_UNTRACED = 0.05  # of GPU time
UNRECOGNISED = 0.1  # of GPU time
FEW_STEPS = 3
HOST_BOUND = 0.15  # `idle_host`, of a step
COMM_HEAVY = 0.15  # transfer, of a step
SLOWER_THAN_LINK = 2.0
EXPERT_SKEW = 0.05  # time lost to the slowest rank's experts, of a step
NEAR_ENOUGH_PERCENT = 3.0  # a gain below this is not worth a finding

# The ceiling
NEAR_CEILING = 0.65  # of the ceiling's rate
SLOW_KERNELS = 0.5  # of the bandwidth
WORTH_NAMING = 0.15  # of the step, or of its bytes
WORTH_QUANTISING = 1.1  # times the ceiling
# With more requests than this, arithmetic may limit a GEMM before memory does.
LARGE_BATCH = 64

# Measured routes
UNEVEN_RANKS = 1.10  # the busiest rank's tokens over the mean
CURABLE_SHARE = 0.05  # of the busiest rank's tokens
LEAST_GAIN_PERCENT = 2

# Serving, from a log
FULL_CACHE_WINDOWS = 2
FULL_CACHE_SHARE = 0.02  # of the busy windows
POOR_ACCEPTANCE = 1.3

# The start
# A phase is worth a finding from this many seconds and this share of the start, less its download.
LARGE_S = 10
LARGE_SHARE = 0.1
USUAL_LAUNCH_S = 45
FAST_DISK_GB_PER_S = 3  # a local NVMe drive
FEW_GRAPH_SIZES = 8
SMALLER_LARGEST_GRAPH = 32
