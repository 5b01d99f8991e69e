_target_: runner.models.pretrained
name: sentence-transformers/all-MiniLM-L6-v2
