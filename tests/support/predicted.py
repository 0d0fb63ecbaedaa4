"""Files with the predictions that a test names, in place of those that the writer would find."""

from contextlib import ExitStack
from unittest import mock

import hptio
from hptio.checkpoint.in_memory import MemoryTensor
from hptio.checkpoint.selection import Selection
from hptio.compress.settings import InheritedSettings
from hptio.folders.bases import linked_base
from hptio.formats.hpt import encoder, nodes, writer
from hptio.relatives.predictions import Leaf, ScoredPrediction, View
from hptio.runtime.workers import Workers
from hptio.storage.folder import LocalFolder
from hptio.storage.publish.file import publish


def view(node, offset, lengths, strides):
    return View(node, Selection(offset, lengths, strides))


def save_predicted(tree, path, predictions, bases=(), compress=None):
    """`predictions` takes `leaf(name, base=None)`, and gives predictions by name."""
    tensors = {name: MemoryTensor(value, None) for name, value in tree.items()}
    settings = InheritedSettings().overridden_by(compress).settings
    with ExitStack() as stack:
        home = LocalFolder(str(path.parent))
        links = [stack.enter_context(linked_base(each, home, None)) for each in bases]

        def leaf(name, base=None):
            if base is None:
                return Leaf(None, list(tree).index(name), tensors[name])
            return Leaf(base, name, links[base].tensors[name])

        def chosen(numbers, codecs, *_):
            found = {
                tensors[name]: ScoredPrediction(0, each) for name, each in predictions(leaf).items()
            }
            return encoder.PredictingEncoder(codecs, found)

        stack.enter_context(mock.patch.object(writer, "choose_encoder", chosen))
        sink = stack.enter_context(publish(path, durable=False))
        file = writer.HptWriter(sink, stack.enter_context(Workers(1)), links)
        paths = {tensor: [(name,)] for name, tensor in tensors.items()}
        numbers = file.add([(tensor, settings) for tensor in paths], paths)
        file.finish(nodes.pack_tree(tensors, numbers), {})
    return path


def shares_of(src, **options):
    """What each tensor takes in a file, as a share of its raw size."""
    with hptio.open(src, **options) as checkpoint:
        return {name: each.meta.stored_bytes / each.nbytes for name, each in checkpoint.items()}
