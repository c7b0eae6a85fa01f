rules:
  imports:
    # Regal does not read data documents. `exeat policy lint` does.
    unresolved-reference:
      except-paths: [data.hours, data.hours.*]
