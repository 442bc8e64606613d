"""Git LFS pointers: the text files that replace large files in a clone that was made without Git LFS."""

import re

POINTER_ERROR = "the file is a Git LFS pointer; download its content with `git lfs pull`"
_MAX_POINTER_BYTES = 1024
_POINTER = re.compile(
    rb"version https?://(?:git-lfs\.github\.com|hawser\.github\.com|git-media\.io)/\S+\r?\n(?:.+\n)*oid "
)
_NON_AUDIO_NAME = re.compile(
    r"(?i)\.(?:jpe?g|png|gif|webp|bmp|tiff?|svg|pdf|txt|md|[ct]sv|jsonl?|xml|html?"
    r"|safetensors|ckpt|pth?|onnx|gguf)$"
)


def is_audio_pointer(head: bytes, name: str) -> bool:
    """Return whether `head` is a pointer whose content may hold audio, which only `name` can rule out."""
    return len(head) <= _MAX_POINTER_BYTES and bool(_POINTER.match(head)) and not _NON_AUDIO_NAME.search(name)
