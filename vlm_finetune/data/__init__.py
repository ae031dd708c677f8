"""Source -> record -> Conversation -> encoded row -> batch."""
