"""Everything that users type or write, checked in full before any work. Nothing here imports torch."""
