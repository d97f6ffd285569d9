"""What a job keeps in the store. docs/store.md describes the keys."""
