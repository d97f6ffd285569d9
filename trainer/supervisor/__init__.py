"""Everything around the training: claim, heartbeat, watchdog, uploads, webhooks, budgets. No torch."""
