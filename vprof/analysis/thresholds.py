"""Every threshold by which vprof judges a run."""

STALL_TIMES_USUAL = 5.0
STALL_EXCESS_MS = 100.0

LATE_WAIT_SHARE = 0.6  # the late rank's wait, at most, over the others' mean
LATE_GAP_OF_BUSY = 0.04
LATE_IN_STEPS = 0.75
LATE_CAUSE_EXPLAINS = 0.4  # of the others' extra wait
MORE_WORK = 0.02  # more thread blocks than the others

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
