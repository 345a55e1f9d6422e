"""`shardgate serve`: the limiter over HTTP. It keeps no state, and offers no administration."""

from shardgate_core.extras import require

require("serve", "fastapi", "uvicorn", "prometheus_client")
