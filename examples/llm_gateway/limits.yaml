# No entity is listed: accounts.py creates them, and applying this file leaves them as they are.
resources:
  llm: # for each entity whose plan does not say otherwise: here, the keys
    rpm: {amount: 60, period: minute, measures: requests}
    tpm: {amount: 2k, period: minute, measures: tokens}
    # On trial: `shardgate refusals` shows whom it would refuse.
    daily: {amount: 20k, reset: day, measures: tokens, shadow: true}

plans:
  project:
    resources:
      llm:
        rpm: {amount: 100, period: minute, measures: requests}
        tpm: {amount: 3k, period: minute, measures: tokens}

  free:
    resources:
      llm: &organisation
        rpm: {amount: 600, period: minute, measures: requests}
        tpm: {amount: 4k, period: minute, measures: tokens}
      "*":
        usd: {amount: 0.15, reset: month, alert_at: [80%]}

  prepaid:
    resources:
      llm: *organisation
      "*":
        usd: {credits: true, alert_below: 1}
