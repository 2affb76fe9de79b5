"""What a job reads and writes outside its working folder, and how a resume deals with that."""
