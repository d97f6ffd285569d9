"""What outlasts a job: the base's weights in a service's worker, and quantised weights on the local disk."""
