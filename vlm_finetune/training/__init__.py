"""Contains what `FinetuneModule` trains with: objectives, the optimizer, validation, callbacks and sharding."""
