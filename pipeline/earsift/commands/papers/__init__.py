"""Reproduction of the experiments of the two papers that earsift implements."""
