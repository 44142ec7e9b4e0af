"""The parts of a submission to RobustBench's model zoo."""
