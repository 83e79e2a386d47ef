"""Start and end a recording: claim a folder, run the program, and watch its processes from outside."""
