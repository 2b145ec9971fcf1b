"""The hypothesis tests."""
