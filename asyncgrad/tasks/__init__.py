"""Text, images or audio in, answers out."""
