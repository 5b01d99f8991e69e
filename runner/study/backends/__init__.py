"""What trains a study's runs: our loop, a user's function, or a user's command."""
