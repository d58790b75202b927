"""Checkpoints between epochs: saving, voting, downloading, serving and uploading them."""
