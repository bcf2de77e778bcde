"""What is made of saved runs: evaluations, comparisons and reports."""
