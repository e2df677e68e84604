"""Does all work on shared file systems for a job, from outside it. Standard library only."""
