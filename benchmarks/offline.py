"""The environment that keeps the peers from reporting usage or looking anything up."""

OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "NO_GCE_CHECK": "true",
}
