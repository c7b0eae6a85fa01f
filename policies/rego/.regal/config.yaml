rules:
  style:
    # The functions judge one rule against the request, so each reads `input`.
    external-reference:
      level: ignore
  imports:
    # The sidecar supplies it.
    unresolved-reference:
      except-paths: [data.links]
