"""The only importer of Hydra: from a command line to jobs, and our sweeper and launcher."""
