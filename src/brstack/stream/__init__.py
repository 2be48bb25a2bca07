"""Steps that take runs and give runs: filtering, sampling and putting in time order."""
