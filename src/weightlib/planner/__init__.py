"""From declarations and headers to one rank's plan: binding, sharding, laying out and tying."""
