"""The process that trains. It reads and writes local files, and talks only to its supervisor."""
