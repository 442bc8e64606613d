"""The `train` command, which fits a model to a label table.

A passage is an interval of a recording, of bounded length, that a model scores as one input.
A model has an encoder, which maps a passage to a vector, and a head, which maps that vector to class
probabilities. A group is a set of related recordings, such as one speaker's, that always share a fold.
"""
