"""A `sitecustomize` module that makes a decoder process signal itself while it decodes a marked recording.

A marked recording ends in `signal=NN`, where NN is the signal number.
"""

import os
import sys

if any(argument.startswith("earsift.audio.decode.") for argument in sys.orig_argv):
    from earsift.audio.decode.recording import RecordingDecoder

    original_decode_samples = RecordingDecoder.decode_samples

    def signal_and_decode_samples(self: RecordingDecoder):
        marker, _, signal_number = self._byte_range.read_tail(len("signal=NN")).partition(b"=")
        if marker == b"signal":
            os.kill(os.getpid(), int(signal_number))
        return original_decode_samples(self)

    RecordingDecoder.decode_samples = signal_and_decode_samples
