"""What the `exeat audit` commands share: reaching a log, here or at a broker, and reading times."""
