# shardgate serve --gates gates.yaml
# A made-up key gets a bucket of its own, so the app must still reject the keys that it does not know.
gates:
  api: &api
    resource: api
    consume: {requests: 1}
    api_key: X-API-Key            # its hash is charged; without one, the client's address
    trusted_proxies: [127.0.0.1]  # the gateway, whose X-Forwarded-For gives that address

  api-nginx:
    <<: *api
    refuse_with_403: true         # nginx turns a 429 from auth_request into a 500
