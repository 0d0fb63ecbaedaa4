"""What a file is, if a few bytes tell, although hptio does not read it."""

import re

from hptio.errors import FormatError
from hptio.storage.source import Source

_EXPORT = "; export its weights with the library that wrote it"
_UNPACK = "; unpack it first"
#: By how the file starts.
_FORMATS = {
    rb"....TFL3": f"a TensorFlow Lite (LiteRT) model{_EXPORT}",
    rb"....ET\d\d": f"an ExecuTorch program{_EXPORT}",
    rb"....PTMF": f"a PyTorch Mobile flatbuffer{_EXPORT}",
    rb"....ORTM": "an ONNX Runtime model; use the .onnx file that it was made from",
    rb"lmgg|fmgg|tjgg|algg": "a GGML, GGMF, GGJT or GGLA file, which came before GGUF; convert it "
    "to GGUF with llama.cpp",
    rb"ptrt|ftrt": f"a TensorRT engine{_EXPORT}",
    rb"7767517\s": "the graph of an ncnn model",
    rb"\x12\x01\0\0\0\0\0\0": f"an MXNet parameter file{_EXPORT}",
    rb"\xba\x16\x4f\x2f": f"a fastText model{_EXPORT}",
    rb"MATLAB 5\.0": "a MATLAB 5 file; read it with scipy.io.loadmat",
    rb"\x08\x01\x12[\x80-\xff]{1,4}[\1-\x7f]\x0a[\x80-\xff]*.[\x0a\x12]": "a TensorFlow SavedModel"
    f"{_EXPORT}",
    rb"ZN[\0-\x09]": "a ZipNN file; decompress it with zipnn",
    rb"\|TZR\|": f"a tensorizer file{_EXPORT}",
    rb"\xfd7zXZ\0": f"compressed with xz{_UNPACK}",
    rb"BZh[1-9]": f"compressed with bzip2{_UNPACK}",
    rb"\x04\x22\x4d\x18": f"compressed with LZ4{_UNPACK}",
    rb"\x78[\x01\x5e\x9c\xda]": f"a zlib stream, as joblib compresses{_UNPACK}",
    rb"7z\xbc\xaf\x27\x1c": f"a 7-Zip archive{_UNPACK}",
    rb"Rar!\x1a\x07": f"a RAR archive{_UNPACK}",
    rb"PAR1": "a Parquet table, not weights",
    rb"ARROW1": "an Arrow table, not weights",
    rb"SQLite format 3\0": "an SQLite database, not weights",
    rb"\x0c\xdb\x3a\x2a": "a part of an OCDBT store, as Orbax writes; name its folder",
}
_MISTAKES = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights; run `git lfs pull`",
    b"<": "an HTML or XML page, not weights; check the address of the download and your access",
}
_TENSORFLOW_INDEX_END = bytes.fromhex("57fb808b247547db")


def named(source: Source, head: bytes) -> FormatError | None:
    for start, what in _FORMATS.items():
        if re.match(start, head, re.DOTALL):
            return FormatError(f"{source.name} is {what}")
    text = head.decode("utf-8-sig", "ignore").encode().lstrip().lower()
    for prefix, what in _MISTAKES.items():
        if text.startswith(prefix):
            return FormatError(f"{source.name} is {what}")
    if source.read(max(0, source.size - 8), 8) == _TENSORFLOW_INDEX_END:
        return FormatError(f"{source.name} is the index of a TensorFlow checkpoint{_EXPORT}")
    return None
