"""Jobs that arrive as payloads: checking them, queueing them, and answering in RunPod's shape."""
