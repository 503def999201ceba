"""Networks, engines and training: everything from image bytes to detections, with no HTTP."""

import os

# OpenVINO sends usage data unless this is set before it is imported.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
