"""Files of tokens end to end, as nanoGPT, llm.c, Megatron, Dolma and datatrove write them."""
