"""Categories to ids: vocabularies, hashing and the encoder."""
