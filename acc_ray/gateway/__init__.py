"""HTTP. Each protocol is a view of the client, as one caller may use it."""

import os

os.environ.setdefault("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false")  # traces are the observer's to send
