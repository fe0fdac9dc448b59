"""`latentstore report`: one self-contained page about a store."""
