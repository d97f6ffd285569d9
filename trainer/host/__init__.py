"""The machine a job runs on: who it is, how fast it is, and whether it will do."""
