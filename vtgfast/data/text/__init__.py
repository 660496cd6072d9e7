"""A query's token vectors: from word vectors, from files, or from an encoder."""
