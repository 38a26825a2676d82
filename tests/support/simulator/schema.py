"""The tables of an nsys export that a simulated run fills, with their columns in nsys's order."""

_ON_GPU = "start end deviceId contextId greenContextId streamId correlationId globalPid"
TABLES = {
    "StringIds": "id value",
    "CUPTI_ACTIVITY_KIND_KERNEL": f"""{_ON_GPU} demangledName shortName mangledName launchType cacheConfig
        registersPerThread gridX gridY gridZ blockX blockY blockZ staticSharedMemory dynamicSharedMemory
        localMemoryPerThread localMemoryTotal gridId sharedMemoryExecuted graphNodeId sharedMemoryLimitConfig
        graphId""",
    "CUPTI_ACTIVITY_KIND_MEMCPY": f"""{_ON_GPU} bytes copyKind deprecatedSrcId srcKind dstKind srcDeviceId
        srcContextId dstDeviceId dstContextId migrationCause graphNodeId virtualAddress copyCount""",
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": f"{_ON_GPU} graphId graphExecId",
    "CUPTI_ACTIVITY_KIND_RUNTIME": "start end eventClass globalTid correlationId nameId returnValue callchainId",
    "NVTX_EVENTS": """start end eventType rangeId category color text globalTid endGlobalTid textId domainId
        uint64Value int64Value doubleValue uint32Value int32Value floatValue jsonTextId jsonText binaryData""",
    "TARGET_INFO_GPU": """vmId id name busLocation isDiscrete totalMemory memoryBandwidth smCount uuid chipName
        cuDevice computeMajor computeMinor""",
    "TARGET_INFO_CUDA_DEVICE": "gpuId cudaId pid uuid numMultiprocessors",
    "TARGET_INFO_SYSTEM_ENV": "globalVid devStateName name nameEnum value",
    "TARGET_INFO_SESSION_START_TIME": "utcEpochNs utcTime localTime systemClockNs",
    "ANALYSIS_DETAILS": "globalVid duration startTime stopTime",
    "META_DATA_CAPTURE": "name value",
    "META_DATA_EXPORT": "name value",
    "PROCESSES": "globalPid pid name",
    "ThreadNames": "nameId priority globalTid",
    "ProcessStreams": "globalPid filenameId contentId",
    "ENUM_CUDA_MEMCPY_OPER": "id name label",
    "ENUM_CUDA_MEM_KIND": "id name label",
}
_TYPES = {
    "id": "INTEGER NOT NULL PRIMARY KEY",
    "start": "INTEGER NOT NULL",
    **dict.fromkeys(("doubleValue", "floatValue"), "REAL"),
    **dict.fromkeys(("value", "name", "label", "text", "jsonText", "binaryData", "uuid", "chipName"), "TEXT"),
    **dict.fromkeys(("busLocation", "devStateName", "utcTime", "localTime"), "TEXT"),
}


def columns(table: str) -> list[str]:
    return TABLES[table].split()


def create_statement(table: str) -> str:
    typed = ", ".join(f"{name} {_TYPES.get(name, 'INTEGER')}" for name in columns(table))
    return f"CREATE TABLE {table} ({typed})"
