"""What a command has left to do, and the time, memory and disk that this will take."""
