resources:
  api: # for the gateways
    requests: 3/minute
  llm: # for caller.mjs
    tokens: {amount: 1000, reset: day}
    streams: 2 concurrent
