"""Loading a label table as examples with frames, for `train`, `evaluate` and `run_paper`."""
