"""Presents llama.cpp's GGUF files as the checkpoint from which they were converted.

`finding` picks the files, and `header` reads and checks them. `config` and `tokenizer` rebuild the
model's small files from the metadata. `views` gives each tensor its name and order in transformers,
`blocks` unpacks the quantized types, and `file` reads tensors through those two.
"""
