"""From a user's files to batches: media, sources, layouts, encoding, index, batching, in that order."""
