"""Finding the job's calls, and deciding which ranges and steps they make."""
