"""`logitd score`: a JSON Lines file of scoring requests in, their results out, in order and resumable."""
