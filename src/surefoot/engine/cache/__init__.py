"""Who holds which KV pages and recurrent states, and the prefix cache that lives in them."""
