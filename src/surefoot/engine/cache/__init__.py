"""The pool of KV pages, and the prefix cache that lives in them."""
