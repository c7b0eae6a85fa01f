"""What a sandbox takes of the machine: limiting it, measuring it and charging for it."""
