"""The only importer of Hydra: from words to jobs, and our sweeper and launcher."""
