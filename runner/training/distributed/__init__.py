"""One run on several processes under torchrun, with DDP or FSDP."""
