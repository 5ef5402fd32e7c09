"""The client's update, the server's step, and whole runs with their transcripts."""
