"""General tools that know nothing of branches: tables, hash maps, workers and progress."""
