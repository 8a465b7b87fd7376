"""The HTML report of a prediction job."""
