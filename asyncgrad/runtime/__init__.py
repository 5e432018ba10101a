"""What a backend implements, and the thread that it runs on."""
