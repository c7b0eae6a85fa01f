rules:
  style:
    # The functions judge one rule against the request, so each reads `input`.
    external-reference:
      level: ignore
