"""HashiCorp Vault: logging in, key-value secrets, leases and Transit. See `docs/vault.md`."""
