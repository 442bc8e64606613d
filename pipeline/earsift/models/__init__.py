"""Audio classifiers: arrays in, arrays out.

`fisher` and `experts` implement the methods of two papers, which their docstrings cite. `neural` has the
convolutional network and the fused model, and `segmentation` computes timelines and utterances. `base`
defines the shared interfaces and terms, and `model.Model` is the public class.
"""
