"""The examples at the end of each command's help. The tests run them."""

import textwrap


def _epilog(examples: str) -> str:
    """A backspace keeps click from wrapping the lines, so that they can be pasted."""
    return "\b\nExamples:" + textwrap.indent(textwrap.dedent(examples), "  ")


MAIN = _epilog("""
    # Shrink a model's folder in place
    hptio pack model/
    # Convert a pickle without running it
    hptio convert last.ckpt last.hpt
    # See a command's options and examples
    hptio convert --help
""")

PACK = _epilog("""
    # Shrink a model's folder in place
    hptio pack model/
    # Pack a model from the Hub into a new folder
    hptio pack hf://HuggingFaceTB/SmolLM2-135M smol/
    # Store a fine-tune as its difference from the base
    hptio pack tuned/ small/ --base model/
""")

UNPACK = _epilog("""
    # Restore a folder in place
    hptio unpack packed/
    # Keep the packed folder, and restore a copy
    hptio unpack packed/ original/
    # Restore a model from a bucket
    hptio unpack s3://models/small/ model/ --storage-option profile=lab
""")

MOUNT = _epilog("""
    # Let any program read a packed model
    hptio mount packed/ view/
    # Mount a delta whose base has moved
    hptio mount delta/ view/ --base model/
""")

CONVERT = _epilog("""
    # Compress a file
    hptio convert model.safetensors model.hpt
    # Take the weights out of a pickle
    hptio convert last.ckpt net.safetensors --subtree state_dict
    # Write a folder of shards for the Hub
    hptio convert packed/ hub/ --format safetensors --max-shard-size 5GB
""")

EXPORT = _epilog("""
    # Write a ported model back, for the original's library
    hptio export ported.hpt back/ --like model/ --remap rules.json
    # Give bare weights the original's shards, config and tokenizer
    hptio export model.safetensors full/ --like model/ --dtype float32
""")

MERGE = _epilog("""
    # Average two models
    hptio merge model/ tuned/ -o soup/
    # Go 30% of the way from one to the other
    hptio merge model/ tuned/ -o blend/ --method slerp --t 0.3
    # Fold a LoRA adapter into its base
    hptio merge model/ adapter/ -o folded/ --method lora
""")

INFO = _epilog("""
    # List a model's tensors
    hptio info model/
    # Look for NaN and infinities
    hptio info last.ckpt --stats
    # Give a script the names, shapes and dtypes
    hptio info model.safetensors --json
""")

DIFF = _epilog("""
    # See which layers a fine-tune changed
    hptio diff model/ tuned/
    # Check that packing changed no value
    hptio diff model/ packed/
    # Allow for rounding
    hptio diff model/ tuned/ --rtol 0.01
""")

STORE = _epilog("""
    # See what a folder of models would shrink to
    hptio store add model/ tuned/ --store shelf/ --dry-run
    # Show the families, and what each member costs
    hptio store list --store shelf/
""")

MATCH = _epilog("""
    # Find the rules between two copies of the same weights
    hptio match model/ model.safetensors -o found.json
    # Keep the rules, though some tensors have none
    hptio match model/ tuned/ -o found.json --allow unmatched
""")

VERIFY = _epilog("""
    # Check a folder, at any depth
    hptio verify packed/
    # Check a delta whose base has moved
    hptio verify delta/ --base model/
""")

SCAFFOLD = _epilog("""
    # Print the classes for a file
    hptio scaffold model.safetensors
    # Keep those for a model's folder as a module
    hptio scaffold model/ > weights.py
""")

TUNE = _epilog("""
    # Tune once; later calls use the result
    hptio tune
    # Keep a record of what was measured
    hptio tune --json > tuning.json
""")
