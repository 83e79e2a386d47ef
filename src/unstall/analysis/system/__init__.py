"""Describe the job as a whole: its restarts, its ranks, its hosts and the resources that it used."""
