"""The FASTTENSOR format of the Rust library Hpt: chunks, and then one JSON document."""
