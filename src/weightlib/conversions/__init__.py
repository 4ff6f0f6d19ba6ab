"""Runs transformers' own conversion tables on lazy tensors. Nothing else imports transformers."""
