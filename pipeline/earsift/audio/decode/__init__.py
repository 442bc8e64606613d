"""Decoding of audio files to 16 kHz mono samples, in a supervised child process."""
