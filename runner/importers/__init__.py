"""Other trainers' logs and tables in; observations out."""
